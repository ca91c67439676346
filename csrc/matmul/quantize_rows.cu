// quantize_rows: rounds activations to E4M3 for FP8 tensor cores, with x = codes * scale.
//
// Shapes:  x, codes [tokens, columns]; scales [tokens], or BY_GROUP of 128 columns [columns / 128, tokens].
//          The scale takes the largest value to 448, unless `fixed_scale` is set.
// Launch:  one block for each token. A thread keeps its VEC8S in registers.
#include "common/fp8.cuh"

struct Args {
  const Element* x;
  uint8_t* codes;
  float* scales;
  int columns;
  float fixed_scale;
};

constexpr int THREADS = 256;

__device__ float largest(const Elements<8>& vec8) {
  float peak = 1e-12f;
#pragma unroll
  for (int i = 0; i < 8; i++) peak = fmaxf(peak, fabsf(vec8[i]));
  return peak;
}

KERNEL(quantize_rows, THREADS, VEC8S <= 8 ? 4 : 1) {
  release_next_kernel();
  await_previous_kernel();
  const int64_t row = int64_t(blockIdx.x) * args.columns;
  const auto column = [](int vec8) { return 8 * (vec8 * THREADS + threadIdx.x); };
  Elements<8> vec8s[VEC8S] = {};
#pragma unroll
  for (int i = 0; i < VEC8S; i++)
    if (column(i) < args.columns) vec8s[i] = Elements<8>::load(args.x + row + column(i));
  float scale = args.fixed_scale;
  if (!BY_GROUP && scale == 0) {
#pragma unroll
    for (int i = 0; i < VEC8S; i++) scale = fmaxf(scale, largest(vec8s[i]));
    scale = block_max(scale) / 448;
  }
  if (!BY_GROUP && threadIdx.x == 0) args.scales[blockIdx.x] = scale;
#pragma unroll
  for (int i = 0; i < VEC8S; i++) {
    if (BY_GROUP) scale = warp_max<1, 16>(largest(vec8s[i])) / 448;
    const float factor = 1 / scale;
    if (column(i) >= args.columns) continue;
    if (BY_GROUP && column(i) % 128 == 0) args.scales[column(i) / 128 * gridDim.x + blockIdx.x] = scale;
    *reinterpret_cast<uint2*>(args.codes + row + column(i)) = {to_e4m3(vec8s[i], 0, factor), to_e4m3(vec8s[i], 4, factor)};
  }
}
