// The LoRA adapters of one matmul: y += b[:, r] * (a[r, :] * x), where r is the token's adapter's range.
#pragma once
#include "common/step.cuh"

struct LoraPool {
  const Element* a;  // [adapters * width, columns]
  const Element* b;  // [rows, adapters * width]
  const int* ranks;  // How much of its width each adapter uses; a multiple of 8.
  const Token* tokens;
  float* middle;  // [tokens, width]
  int width;
  int b_stride;
};

// A token's. It may be read before the previous kernel has finished.
struct Adapter {
  int index = -1, rank = 0;

  __device__ static Adapter of(const LoraPool& lora, int token, bool real) {
    const int index = real ? lora.tokens[token].adapter : -1;
    return {index, index < 0 ? 0 : lora.ranks[index]};
  }
  __device__ Adapter of_lane(int lane) const { return {__shfl_sync(ALL_LANES, index, lane), __shfl_sync(ALL_LANES, rank, lane)}; }
};

// What N consecutive outputs gain, once `lora_a` has run.
template <int N> __device__ inline Run<float, N> apply_lora_b(const LoraPool& lora, int token, int64_t row, Adapter adapter) {
  const Element* b = lora.b + row * lora.b_stride + adapter.index * lora.width;
  Run<float, N> sums = {};
  constexpr int AT_ONCE = N == 1 ? 4 : 1;
  for (int first = 0; first < adapter.rank; first += 8 * AT_ONCE) {
    Run<float, 8> middle[AT_ONCE];
    Elements<8> weights[AT_ONCE][N];
#pragma unroll
    for (int vec8 = 0; vec8 < AT_ONCE; vec8++) {
      const int at = min(first + 8 * vec8, adapter.rank - 8);
      middle[vec8] = Run<float, 8>::load(lora.middle + token * lora.width + at);
#pragma unroll
      for (int n = 0; n < N; n++) weights[vec8][n] = Elements<8>::load(b + n * lora.b_stride + at);
    }
#pragma unroll
    for (int vec8 = 0; vec8 < AT_ONCE; vec8++)
#pragma unroll
      for (int i = 0; i < 8 * N; i++)
        sums[i / 8] = fmaf(weights[vec8][i / 8][i % 8], first + 8 * vec8 < adapter.rank ? middle[vec8][i % 8] : 0, sums[i / 8]);
  }
  return sums;
}
