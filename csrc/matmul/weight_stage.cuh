// One k-block of many tiles, as the kernels whose warps have different rows keep it in a ring's stage.
//
// The TMA starts a copy only every 70 cycles or so, so all the tiles go in one.
#pragma once
#include "matmul/decoders.cuh"

struct WeightMaps {
  TmaMatrix codes;
  TmaMatrix side;
  int tiles;  // In each TMA tile.
};

template <int COUNT> struct WeightStage {
  static constexpr int TILE_BYTES = Decoder::RUNS * Decoder::K_BLOCK_BYTES, CODE_BYTES = COUNT * TILE_BYTES;
  static constexpr int ALIGNMENT = Decoder::RUNS == 1 ? 128 : 1024;
  static constexpr int BYTES = ceil_div(CODE_BYTES + COUNT * Decoder::SIDE_BYTES, ALIGNMENT) * ALIGNMENT;

  template <class WeightRing>
  __device__ static void fill(WeightRing& ring, const Weights& weights, const WeightMaps& maps, int first_tile, int k_block, bool once) {
    uint8_t* stage = ring.begin_fill(maps.tiles * (TILE_BYTES + Decoder::SIDE_BYTES));
    const KBlock from = stored_k_block(weights, first_tile, k_block);
    const int inside = min(maps.tiles, ceil_div(weights.rows, TILE_ROWS) - first_tile);
    // TMA tiles that are not swizzled count their columns in 8 bytes.
    if (Decoder::RUNS > 1) ring.template copy_tma_tiles<COUNT * TILE_ROWS, 1>(stage, maps.codes, first_tile * TILE_ROWS, 64 * k_block, once);
    else if (TMA) ring.template copy_tma_tiles<1, 1>(stage, maps.codes, first_tile, k_block * TILE_BYTES / 8, once);
    else ring.copy_runs(stage, TILE_BYTES, from.codes, from.run_stride, inside, TILE_BYTES);
    if constexpr (Decoder::SIDE_BYTES > 0) {
      if (TMA) ring.template copy_tma_tiles<1, 1>(stage + CODE_BYTES, maps.side, first_tile, k_block * Decoder::SIDE_BYTES / 8, once);
      else ring.copy_runs(stage + CODE_BYTES, Decoder::SIDE_BYTES, from.side, weights.k_blocks * Decoder::SIDE_BYTES, inside, Decoder::SIDE_BYTES);
    }
    ring.end_fill();
  }

  __device__ static KBlock k_block(const uint8_t* stage, int tile, const SharedTable& table) {
    return table.k_block(stage + tile * TILE_BYTES, stage + CODE_BYTES + tile * Decoder::SIDE_BYTES, IN_TMA_TILE);
  }
};
