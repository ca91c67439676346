// The LoRA adapters of one product: y += up[:, a] * (down[a, :] * x), where a is the token's adapter's range.
#pragma once
#include "common/step.cuh"

struct LoraPool {
  const Element* down;  // [adapters * width, columns]
  const Element* up;    // [rows, adapters * width]
  const int* ranks;     // How much of its width each adapter uses; a multiple of 8.
  const Token* tokens;
  float* shrunk;  // [tokens, width]
  int width;
  int up_stride;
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
template <int N> __device__ inline Run<float, N> expand(const LoraPool& lora, int token, int64_t row, Adapter adapter) {
  const Element* up = lora.up + row * lora.up_stride + adapter.index * lora.width;
  Run<float, N> sums = {};
  constexpr int AT_ONCE = N == 1 ? 4 : 1;
  for (int first = 0; first < adapter.rank; first += 8 * AT_ONCE) {
    Run<float, 8> shrunk[AT_ONCE];
    Elements<8> weights[AT_ONCE][N];
#pragma unroll
    for (int piece = 0; piece < AT_ONCE; piece++) {
      const int at = min(first + 8 * piece, adapter.rank - 8);
      shrunk[piece] = Run<float, 8>::load(lora.shrunk + token * lora.width + at);
#pragma unroll
      for (int n = 0; n < N; n++) weights[piece][n] = Elements<8>::load(up + n * lora.up_stride + at);
    }
#pragma unroll
    for (int piece = 0; piece < AT_ONCE; piece++)
#pragma unroll
      for (int i = 0; i < 8 * N; i++)
        sums[i / 8] = fmaf(weights[piece][i / 8][i % 8], first + 8 * piece < adapter.rank ? shrunk[piece][i % 8] : 0, sums[i / 8]);
  }
  return sums;
}
