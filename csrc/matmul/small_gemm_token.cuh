// small_gemm's items for the experts' down in a step of one token. It does combine_experts' work too.
//
// Shapes:  x [rows, columns], a row for each of the token's experts; addend [hidden] or null; see epilogue.cuh.
// Items:   at most one to a block: TILES <= 2 tiles of the output. Warp r has those tiles of row r's expert.
// Order:   as in small_gemm_experts.cuh and then combine_experts, bit for bit.
#pragma once
#include "matmul/small_gemm_routed.cuh"

struct Scratch {
  OwnRoutes routes;
  Element results[SLOTS][TILES * TILE_ROWS];
};
using WeightRing = Ring<weight_stages(MOST_WEIGHT_STAGES, X_STAGES * X_BYTES + sizeof(Scratch) + 32), Stage::BYTES, WARPS>;
struct Shared {
  ActivationRing::Storage activations;
  alignas(1024) WeightRing::Storage weights;
  SharedTable table;
  Scratch scratch;
};

__device__ void stream_weights(const Args& args, const Routes& routes, WeightRing& ring, int first_tile) {
  const int rows = routes.totals[1];
  for (int k_block = 0; k_block < args.weights.k_blocks; k_block++) {
    ring.limit_in_flight<IN_FLIGHT_BYTES>();
    uint8_t* stage = Stage::begin_fill(ring, args.maps, rows);
    for (int row = 0; row < rows; row++)
      Stage::copy_part(ring, stage, row, args.weights, args.maps, routes.groups[row].expert * args.experts.tiles + first_tile, k_block, true);
    ring.end_fill();
  }
  ring.finish_filling();
}

__device__ void compute(const Args& args, const Routes& routes, Shared& shared, WeightRing& weights, ActivationRing& activations, int first_tile, int warp) {
  const bool works = warp < routes.totals[1];
  const RowScales scales(args, works ? routes.groups[warp].expert : 0, first_tile, args.experts.tiles - first_tile);
  const int slot = works ? routes.pairs[warp] : 0;
  Sums sums[CHAINS] = {};
  for (int k_block = 0; k_block < args.weights.k_blocks; k_block++) {
    const uint8_t *stage = weights.begin_read(), *tma_tiles = activations.begin_read();
    if (works) multiply<1>(sums[0], sums[CHAINS - 1], stage, tma_tiles + warp / 8 * 8 * TMA_ROW_BYTES, shared.table, warp);
    weights.end_read(), activations.end_read();
  }
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    const auto y = scales.apply(sums, t, 0, {1, 1});
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (works && token_of(lane_id() % 4 * 2 + i % 2) == warp % 8) shared.scratch.results[slot][t * TILE_ROWS + i / 2 * 8 + lane_id() / 4] = to_element(y[i]);
  }
}

// The warp that gathers x makes the outputs, and loads what they need while the others multiply.
__device__ void gather_and_combine(const Args& args, const Routes& routes, Shared& shared, ActivationRing& activations, int first_tile) {
  const int lane = lane_id();
  Output<1> output(args.outputs, 0, first_tile * TILE_ROWS + lane, blockIdx.x < args.runs && lane < TILES * TILE_ROWS);
  await_previous_kernel();
  output.read_inputs(args.outputs);
  const float own_weight = args.router.weights[min(lane, SLOTS)];
  const Element addend = args.addend && output.live ? args.addend[output.row] : 0;
  gather_activations<SLOTS>(args, routes, activations, {0, 0, uint16_t(routes.totals[1])});
  await_copies();
  sync_first<32 * WARPS + 32>();
  float sum = 0;
#pragma unroll
  for (int slot = 0; slot <= SLOTS; slot++)
    sum = add_weighted(sum, __shfl_sync(ALL_LANES, own_weight, slot), to_float(slot < SLOTS ? shared.scratch.results[slot][lane % (TILES * TILE_ROWS)] : addend));
  output.write(args.outputs, {sum}, {}, 1);
}

__device__ void run_items(const Args& args, Shared& shared, WeightRing& weights, ActivationRing& activations) {
  const int warp = warp_id(), first_tile = blockIdx.x % args.runs * TILES;  // A block with no item repeats another's loads.
  const Routes routes = begin_block(args, shared.scratch.routes, shared.table, warp);
  if (warp == WEIGHT_LOADER) return stream_weights(args, routes, weights, first_tile);
  if (warp == X_LOADER) return gather_and_combine(args, routes, shared, activations, first_tile);
  compute(args, routes, shared, weights, activations, first_tile, warp);
  sync_first<32 * WARPS + 32>();
}
