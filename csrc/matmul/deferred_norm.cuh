// With `squares`, a matmul's x still lacks the division of its RMSNorm, which is applied to the sums instead.
#pragma once
#include "common/common.cuh"

struct DeferredNorm {
  const float* squares;  // [tokens, squares_stride(width)]: each tile's sum.
  int width;
  float eps;
  float peak;
};

// A token's squares have room for whole fours of tiles.
__device__ inline int squares_stride(int width) { return 4 * ceil_div(width, 4 * TILE_ROWS); }

// What a token's sums still lack of its input's norm. A whole warp calls it.
__device__ inline float token_scale(const DeferredNorm& norm, int token) {
  if (!norm.squares) return 1;
  const int count = ceil_div(norm.width, TILE_ROWS);
  const float* squares = norm.squares + token * squares_stride(norm.width);
  float total = 0;
#pragma unroll 1
  for (int base = 4 * lane_id(); base < count; base += 256) {
    const Run<float, 4> fours[2] = {Run<float, 4>::load(squares + base), Run<float, 4>::load(squares + (base + 128 < count ? base + 128 : base))};
#pragma unroll
    for (int i = 0; i < 8; i++) total += base + i / 4 * 128 + i % 4 < count ? fours[i / 4][i % 4] : 0;
  }
  return __fmul_rn(rsqrtf(fmaf(warp_sum(total), reciprocal_fast(norm.width), norm.eps)), norm.peak);
}
