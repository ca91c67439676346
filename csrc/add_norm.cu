// add_norm: residual += delta, if there is one; out = residual * rsqrt(mean(residual^2) + eps) * gain.
//
// Shapes:  residual, delta, out [tokens, hidden]; gain [hidden]; hidden % 8 == 0.
// Launch:  one block for each token.
// Order:   thread i sums pieces i, i + 512, ... of 8 elements, then block_sum. It depends on hidden alone.
#include "common.cuh"

struct Args {
  Element* residual;
  const Element* delta;
  const float* gain;
  Element* out;
  int hidden;
  float eps;
};

constexpr int THREADS = 512;

KERNEL(add_norm, THREADS, 2) {
  release_next_kernel();
  await_previous_kernel();
  const int64_t row = int64_t(blockIdx.x) * args.hidden;
  float values[8], squares = 0;
  for (int at = 8 * threadIdx.x; at < args.hidden; at += 8 * THREADS) {
    auto sum = Elements<8>::load(args.residual + row + at);
    if (args.delta) {
      const auto delta = Elements<8>::load(args.delta + row + at);
#pragma unroll
      for (int i = 0; i < 8; i++) values[i] = sum[i] + delta[i];
      sum = Elements<8>::from(values);
      sum.store(args.residual + row + at);
    }
#pragma unroll
    for (int i = 0; i < 8; i++) squares += sum[i] * sum[i];
  }
  const float scale = rsqrtf(block_sum(squares) / args.hidden + args.eps);
  for (int at = 8 * threadIdx.x; at < args.hidden; at += 8 * THREADS) {
    const auto sum = Elements<8>::load(args.residual + row + at);
    const float4 gain[2] = {*reinterpret_cast<const float4*>(args.gain + at), *reinterpret_cast<const float4*>(args.gain + at + 4)};
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = sum[i] * scale * (&gain[i / 4].x)[i % 4];
    Elements<8>::from(values).store(args.out + row + at);
  }
}
