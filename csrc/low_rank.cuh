// The LoRA adapters of one product: y += up[:, a] * (down[a, :] * x), where a is the token's adapter's range.
#pragma once
#include "step.cuh"

struct LowRank {
  const Element* down;  // [adapters * width, columns]
  const Element* up;    // [rows, adapters * width]
  const int* ranks;     // How much of its width each adapter uses; a multiple of 8.
  const Token* tokens;
  float* shrunk;  // [tokens, width]
  int width;
  int up_stride;
};

__device__ inline int rank_of(const LowRank& low_rank, int adapter) { return adapter < 0 ? 0 : low_rank.ranks[adapter]; }

// One output's addition, once `shrink` has run.
__device__ inline float expand(const LowRank& low_rank, int token, int64_t row, int adapter, int rank) {
  const Element* up = low_rank.up + row * low_rank.up_stride + adapter * low_rank.width;
  const float4* shrunk = reinterpret_cast<const float4*>(low_rank.shrunk + token * low_rank.width);
  float sum = 0;
#pragma unroll 2
  for (int at = 0; at < rank; at += 8) {
    const auto weights = Elements<8>::load(up + at);
    const float4 values[2] = {shrunk[at / 4], shrunk[at / 4 + 1]};
#pragma unroll
    for (int i = 0; i < 8; i++) sum = fmaf(weights[i], (&values[i / 4].x)[i % 4], sum);
  }
  return sum;
}
