// quantize_rows: rounds activations to E4M3 for FP8 tensor cores, with x = codes * scale.
//
// Shapes:  x, codes [tokens, columns]; scales [tokens], or BY_GROUP of 128 columns [columns / 128, tokens].
//          The scale takes the largest value to 448, unless `fixed_scale` is set.
// Launch:  one block for each token.
#include "fp8.cuh"

struct Args {
  const Element* x;
  uint8_t* codes;
  float* scales;
  int columns;
  float fixed_scale;
};

constexpr int THREADS = 512;

__device__ float largest(const Elements<8>& piece) {
  float peak = 1e-12f;
#pragma unroll
  for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(piece[i]));
  return peak;
}

KERNEL(quantize_rows, THREADS, 2) {
  release_next_kernel();
  await_previous_kernel();
  const int64_t row = int64_t(blockIdx.x) * args.columns;
  float scale = args.fixed_scale;
  if (!BY_GROUP && scale == 0) {
#pragma unroll 4
    for (int at = 8 * threadIdx.x; at < args.columns; at += 8 * THREADS) scale = fmaxf(scale, largest(Elements<8>::load(args.x + row + at)));
    scale = block_max(scale) / 448;
  }
  if (!BY_GROUP && threadIdx.x == 0) args.scales[blockIdx.x] = scale;
#pragma unroll 2
  for (int base = 0; base < args.columns; base += 8 * THREADS) {
    const int at = base + 8 * threadIdx.x;
    const auto piece = at < args.columns ? Elements<8>::load(args.x + row + at) : Elements<8>{};
    if (BY_GROUP) scale = warp_max<1, 16>(largest(piece)) / 448;
    if (at >= args.columns) continue;
    if (BY_GROUP && at % 128 == 0) args.scales[at / 128 * gridDim.x + blockIdx.x] = scale;
    *reinterpret_cast<uint2*>(args.codes + row + at) = {to_e4m3(piece, 0, 1 / scale), to_e4m3(piece, 4, 1 / scale)};
  }
}
