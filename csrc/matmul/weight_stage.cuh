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

// Its COUNT tiles may come from several places in the weight, in equal PARTS.
template <int COUNT, int PARTS = 1> struct WeightStage {
  static constexpr int TILE_BYTES = Decoder::RUNS * Decoder::K_BLOCK_BYTES, PART_TILES = COUNT / PARTS;
  static constexpr int ALIGNMENT = Decoder::RUNS == 1 ? 128 : 1024, PART_ALIGNMENT = PARTS == 1 ? 1 : 128;
  static constexpr int PART_CODE_BYTES = ceil_div(PART_TILES * TILE_BYTES, PART_ALIGNMENT) * PART_ALIGNMENT, CODE_BYTES = PARTS * PART_CODE_BYTES;
  static constexpr int PART_SIDE_BYTES = ceil_div(PART_TILES * Decoder::SIDE_BYTES, PART_ALIGNMENT) * PART_ALIGNMENT;
  static constexpr int BYTES = ceil_div(CODE_BYTES + PARTS * PART_SIDE_BYTES, ALIGNMENT) * ALIGNMENT;

  template <class WeightRing> __device__ static uint8_t* begin_fill(WeightRing& ring, const WeightMaps& maps, int parts) {
    return ring.begin_fill(parts * maps.tiles * (TILE_BYTES + Decoder::SIDE_BYTES));
  }

  template <class WeightRing>
  __device__ static void copy_part(WeightRing& ring, uint8_t* stage, int part, const Weights& weights, const WeightMaps& maps, int first_tile, int k_block, bool once) {
    uint8_t *codes = stage + part * PART_CODE_BYTES, *side = stage + CODE_BYTES + part * PART_SIDE_BYTES;
    const KBlock from = stored_k_block(weights, first_tile, k_block);
    const int inside = min(maps.tiles, ceil_div(weights.rows, TILE_ROWS) - first_tile);
    // TMA tiles that are not swizzled count their columns in 8 bytes.
    if (Decoder::RUNS > 1) ring.template copy_tma_tiles<PART_TILES * TILE_ROWS, 1>(codes, maps.codes, first_tile * TILE_ROWS, 64 * k_block, once);
    else if (TMA) ring.template copy_tma_tiles<1, 1>(codes, maps.codes, first_tile, k_block * TILE_BYTES / 8, once);
    else ring.copy_runs(codes, TILE_BYTES, from.codes, from.run_stride, inside, TILE_BYTES);
    if constexpr (Decoder::SIDE_BYTES > 0) {
      if (TMA) ring.template copy_tma_tiles<1, 1>(side, maps.side, first_tile, k_block * Decoder::SIDE_BYTES / 8, once);
      else ring.copy_runs(side, Decoder::SIDE_BYTES, from.side, weights.k_blocks * Decoder::SIDE_BYTES, inside, Decoder::SIDE_BYTES);
    }
  }

  template <class WeightRing>
  __device__ static void fill(WeightRing& ring, const Weights& weights, const WeightMaps& maps, int first_tile, int k_block, bool once) {
    copy_part(ring, begin_fill(ring, maps, 1), 0, weights, maps, first_tile, k_block, once);
    ring.end_fill();
  }

  // Tile `tile` of the part.
  __device__ static KBlock k_block(const uint8_t* stage, int tile, const SharedTable& table, int part = 0) {
    return table.k_block(stage + part * PART_CODE_BYTES + tile * TILE_BYTES, stage + CODE_BYTES + part * PART_SIDE_BYTES + tile * Decoder::SIDE_BYTES, IN_TMA_TILE);
  }
};
