// add_norm: residual = (residual + RMSNorm(delta)) * residual_scale; out = RMSNorm(residual).
//
// Shapes:  residual, delta, out [tokens, hidden]; gains [hidden]; hidden % 8 == 0. The delta, its norm and `out` are
//          each optional. In place of a delta there may be partials [splits, tokens, hidden], which add up to one.
// Launch:  blocks take tokens in turn.
// Order:   thread i sums pieces i, i + 512, ... of 8 elements, then block_sum. It depends on hidden alone.
#include "common.cuh"

struct Args {
  Element* residual;
  const Element* delta;
  const float* partials;
  const float* delta_gain;
  const float* gain;
  const int* places;
  Element* out;
  int tokens;
  int hidden;
  int splits;
  float delta_eps;
  float eps;
  float residual_scale;
};

constexpr int THREADS = 512;

template <class Piece> __device__ float squares_of(const Piece& piece) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) squares += piece[i] * piece[i];
  return squares;
}

using Floats = Run<float, 8>;

__device__ Floats delta_piece(const Args& args, int64_t at) {
  Floats values = {};
  if (args.delta) {
    const auto piece = Elements<8>::load(args.delta + at);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = piece[i];
  }
#pragma unroll 4
  for (int64_t split = 0; split < args.splits; split++) {
    const Floats part = Floats::load(args.partials + split * args.tokens * args.hidden + at);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] += part[i];
  }
  return values;
}

SMALL_KERNEL(add_norm, THREADS) {
  release_next_kernel();
  const auto each_piece = [&](auto visit) {
    for (int at = 8 * threadIdx.x; at < args.hidden; at += 8 * THREADS) visit(at);
  };
  if (blockIdx.x == 0)
    each_piece([&](int at) {
      if (args.gain) prefetch(args.gain + at);
      if (args.delta_gain) prefetch(args.delta_gain + at);
    });
  await_previous_kernel();

  for (int64_t token = blockIdx.x; token < args.tokens; token += gridDim.x) {
    Element* residual = args.residual + token * args.hidden;
    float values[8], squares = 0, delta_scale = 1;
    if (args.delta_gain) {
      each_piece([&](int at) { squares += squares_of(delta_piece(args, token * args.hidden + at)); });
      delta_scale = rsqrtf(block_sum(squares) / args.hidden + args.delta_eps), squares = 0;
    }
    each_piece([&](int at) {
      auto sum = Elements<8>::load(residual + at);
      if (args.delta || args.splits) {
        const Floats change = delta_piece(args, token * args.hidden + at);
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = change[i];
        if (args.delta_gain) {
          const Floats gains = Floats::load(args.delta_gain + at);
#pragma unroll
          for (int i = 0; i < 8; i++) values[i] *= delta_scale * gains[i];
        }
#pragma unroll
        for (int i = 0; i < 8; i++) values[i] = (sum[i] + values[i]) * args.residual_scale;
        sum = Elements<8>::from(values);
        sum.store(residual + at);
      }
      squares += squares_of(sum);
    });
    if (!args.gain) continue;
    const float scale = rsqrtf(block_sum(squares) / args.hidden + args.eps);
    each_piece([&](int at) {
      const auto sum = Elements<8>::load(residual + at);
      const Floats gains = Floats::load(args.gain + at);
#pragma unroll
      for (int i = 0; i < 8; i++) values[i] = sum[i] * scale * gains[i];
      Elements<8>::from(values).place(args.out + token * args.hidden, at, args.places);
    });
  }
}
