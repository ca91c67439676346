// One span of many tiles, as the kernels whose warps have different rows keep it in a ring's slot.
//
// The copy engine starts a copy only every 70 cycles or so, so all the tiles go in one.
#pragma once
#include "matmul/decoders.cuh"

struct TileBoxes {
  Boxed codes;
  Boxed side;
  int tiles;  // In each box.
};

template <int COUNT> struct TileSlot {
  static constexpr int TILE_BYTES = Decoder::RUNS * Decoder::SPAN_BYTES, CODE_BYTES = COUNT * TILE_BYTES;
  static constexpr int ALIGNMENT = Decoder::RUNS == 1 ? 128 : 1024;
  static constexpr int BYTES = ceil_div(CODE_BYTES + COUNT * Decoder::SIDE_BYTES, ALIGNMENT) * ALIGNMENT;

  template <class WeightRing>
  __device__ static void fill(WeightRing& ring, const Weights& weights, const TileBoxes& boxes, int first_tile, int span, bool once) {
    uint8_t* slot = ring.begin_fill(boxes.tiles * (TILE_BYTES + Decoder::SIDE_BYTES));
    const Span from = stored_span(weights, first_tile, span);
    const int inside = min(boxes.tiles, ceil_div(weights.rows, TILE_ROWS) - first_tile);
    // Boxes that are not swizzled count their columns in 8 bytes.
    if (Decoder::RUNS > 1) ring.template copy_boxes<COUNT * TILE_ROWS, 1>(slot, boxes.codes, first_tile * TILE_ROWS, 64 * span, once);
    else if (HOPPER) ring.template copy_boxes<1, 1>(slot, boxes.codes, first_tile, span * TILE_BYTES / 8, once);
    else ring.copy_runs(slot, TILE_BYTES, from.codes, from.run_stride, inside, TILE_BYTES);
    if constexpr (Decoder::SIDE_BYTES > 0) {
      if (HOPPER) ring.template copy_boxes<1, 1>(slot + CODE_BYTES, boxes.side, first_tile, span * Decoder::SIDE_BYTES / 8, once);
      else ring.copy_runs(slot + CODE_BYTES, Decoder::SIDE_BYTES, from.side, weights.spans * Decoder::SIDE_BYTES, inside, Decoder::SIDE_BYTES);
    }
    ring.end_fill();
  }

  __device__ static Span span(const uint8_t* slot, int tile, const SharedTable& table) {
    return table.span(slot + tile * TILE_BYTES, slot + CODE_BYTES + tile * Decoder::SIDE_BYTES, IN_BOX);
  }
};
