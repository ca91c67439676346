// What the kernels of latent attention share.
//
// A page holds each position's rotated key (ROPE_DIM), which all heads share, and its normed latent (LATENT_DIM).
// kv_b_proj would *expand* a latent into each head's other key elements (NOPE_DIM) and its value (OUTPUT_DIM). Long
// chunks of a prompt do so. Every other token is *absorbed*: its queries are multiplied by the keys' half of that
// weight, it attends to the pages as they are, and the values' half is applied to the result.
// A head's query is its rotary elements, then the others. An absorbed one is LATENT_DIM elements, then the rotary ones.
#pragma once
#include "common/step.cuh"

constexpr int LATENT_MAX_SPLITS = 128, EXPANDED_TILE = 128, MIN_EXPANDED_TOKENS = 64;

// An absorbed token. Its index in the step's list of them is its *row*.
struct alignas(16) Absorbed {
  int token, angle_row, first_split, splits;
};

// One row's attention over positions begin to end.
struct alignas(16) LatentSplit {
  int row, slot, begin, end;
  int spare_index;  // The KV index of the last position where that is an alternate's, and else negative.
};

// Up to EXPANDED_TILE positions of one slot. Its index in the list is its place among the expanded keys and values.
struct alignas(16) ExpandedTile {
  int slot, begin, end;
};

// The step's work. It was finished before the chain of overlapping kernels began, so it may be read at once.
struct LatentWork {
  Absorbed* absorbed;
  LatentSplit* splits;
  ExpandedTile* tiles;
  int* counts;  // Of each of the three.
};
enum LatentCount { ABSORBED_COUNT, SPLIT_COUNT, TILE_COUNT };

struct LatentPages {
  uint8_t* keys;
  uint8_t* latents;
  const int* table;
  int table_stride;
  int page_rows;
};

__device__ inline int64_t pool_row(const LatentPages& pages, int kv_index) {
  return pages.table[kv_index / PAGE_TOKENS] * pages.page_rows + kv_index % PAGE_TOKENS;
}

// Each split's weighted mean of latents for each head, and the logarithm of its weights' sum.
struct Partials {
  Element* means;  // [splits, heads, LATENT_DIM]
  float* logs;     // [splits, heads], to base 2
  int heads;
};

// Eight columns of a head's result. Order: splits ascend, six at a time.
template <int DIM> __device__ inline Elements<8> merge_splits(const Partials& partials, const Absorbed& row, int head, int column) {
  constexpr int BATCH = 6;
  float peak = -INFINITE, total = 0, values[8] = {};
#pragma unroll 1
  for (int base = 0; base < row.splits; base += BATCH) {
    Elements<8> means[BATCH];
    float logs[BATCH], new_peak = peak;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const uint32_t at = (row.first_split + min(base + i, row.splits - 1)) * partials.heads + head;
      means[i] = Elements<8>::load(partials.means + uint64_t(at) * DIM + column);
      logs[i] = partials.logs[at];
      new_peak = fmaxf(new_peak, logs[i]);
    }
    const float keep = exp2_fast(peak - new_peak);
    peak = new_peak, total = __fmul_rn(total, keep);
#pragma unroll
    for (int j = 0; j < 8; j++) values[j] = __fmul_rn(values[j], keep);
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const float weight = base + i < row.splits ? exp2_fast(logs[i] - peak) : 0;
      total = __fadd_rn(total, weight);
#pragma unroll
      for (int j = 0; j < 8; j++) values[j] = fmaf(means[i][j], weight, values[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < 8; j++) values[j] = __fmul_rn(values[j], reciprocal_fast(total));
  return Elements<8>::from(values);
}
