// small_gemm's items for stacked experts: one of `runs` runs of an expert's tiles, for one group. See routes.cuh.
//
// Shapes:  with a gated EPILOGUE, x [tokens, columns], or [rows, columns] if it is GATHERED, and out [rows, 8 * tiles].
//          With STORE, which is down, x [rows, columns] and out [pairs, 16 * tiles].
// Order:   k-blocks ascend, in one sum for each of CHAINS, which are added last. No other token matters.
#pragma once
#include "matmul/small_gemm_routed.cuh"

struct Scratch {
  OwnRoutes routes;
  float token_scales[32];
};
using WeightRing = Ring<weight_stages(MOST_WEIGHT_STAGES, X_STAGES * X_BYTES + sizeof(Scratch) + 32), Stage::BYTES, WARPS>;
struct Shared {
  ActivationRing::Storage activations;
  alignas(1024) WeightRing::Storage weights;
  SharedTable table;
  Scratch scratch;
};

struct Item {
  Group group;
  int first_tile, tiles;  // Within the expert.
};

// A block with no item repeats another's loads, for if it left at once, two blocks of the next kernel could share its SM.
template <class Visit> __device__ void each_item(const Args& args, const Routes& routes, Visit visit) {
  const uint32_t items = routes.totals[0] * args.runs;
  for (uint32_t index = blockIdx.x; items && index < max(items, gridDim.x); index += gridDim.x) {
    const uint32_t item = index < items ? index : index % items;
    const int first_tile = item % args.runs * (WARPS * TILES);
    visit(Item{routes.groups[item / args.runs], first_tile, index < items ? args.experts.tiles - first_tile : 0});
  }
}

__device__ void stream_weights(const Args& args, WeightRing& ring, const Item& item) {
  for (int k_block = 0; k_block < args.weights.k_blocks; k_block++) {
    ring.limit_in_flight<IN_FLIGHT_BYTES>();
    Stage::fill(ring, args.weights, args.maps, item.group.expert * args.experts.tiles + item.first_tile, k_block, item.group.count < TOKENS);
  }
}

__device__ void store(const Args& args, const Routes& routes, const float* token_scales, const Item& item, const RowScales& scales, const Sums (&sums)[CHAINS], int octet, int warp) {
  constexpr int HALVES = DOWN ? 2 : 1;
  const auto row_of = [&](int column) { return item.group.first_row + min(8 * octet + token_of(column), item.group.count - 1); };
  Run<float, 2> own_scales = {1, 1};
  if (!DOWN && args.outputs.norm.squares)
#pragma unroll
    for (int next = 0; next < 2; next++) own_scales[next] = token_scales[routes.pairs[row_of(lane_id() % 4 * 2 + next)] / SLOT_COUNT];
  // Once transposed, a lane has two neighbouring outputs of one token.
  const int row = row_of(lane_id() / 4);
  const int64_t first_tile = int64_t(DOWN ? routes.pairs[row] : row) * args.experts.tiles + item.first_tile + warp * TILES;
  uint32_t* out = static_cast<uint32_t*>(args.outputs.out) + first_tile * (4 * HALVES) + lane_id() % 4;
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    auto y = scales.apply(sums, t, octet, own_scales);
    if (!DOWN) y[0] = activated<EPILOGUE>(args.experts, y[0], y[2]), y[1] = activated<EPILOGUE>(args.experts, y[1], y[3]);
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      const uint32_t pair = transpose_matrix(pack(y[2 * half], y[2 * half + 1]));
      if (warp * TILES + t < item.tiles && 8 * octet + token_of(lane_id() / 4) < item.group.count) out[(t * HALVES + half) * 4] = pair;
    }
  }
}

// With the fewest octets that hold the group.
template <int USED_OCTETS = OCTETS>
__device__ void compute(const Args& args, const Routes& routes, Shared& shared, WeightRing& weights, ActivationRing& activations, const Item& item, int warp) {
  if constexpr (USED_OCTETS > 1)
    if (item.group.count <= 4 * USED_OCTETS) return compute<USED_OCTETS / 2>(args, routes, shared, weights, activations, item, warp);
  const RowScales scales(args, item.group.expert, item.first_tile + warp * TILES, item.tiles - warp * TILES);
  Sums sums[CHAINS] = {};
  for (int k_block = 0; k_block < args.weights.k_blocks; k_block++) {
    const uint8_t *tma_tiles = activations.begin_read(), *stage = weights.begin_read();
    if (warp * TILES < item.tiles) multiply<USED_OCTETS>(sums[0], sums[CHAINS - 1], stage, tma_tiles, shared.table, warp);
    weights.end_read(), activations.end_read();
  }
#pragma unroll
  for (int octet = 0; octet < USED_OCTETS; octet++) store(args, routes, shared.scratch.token_scales, item, scales, sums, octet, warp);
}

__device__ void run_items(const Args& args, Shared& shared, WeightRing& weights, ActivationRing& activations) {
  const int warp = warp_id();
  const Routes routes = begin_block(args, shared.scratch.routes, shared.table, warp);
  if (warp == WEIGHT_LOADER) {
    each_item(args, routes, [&](const Item& item) { stream_weights(args, weights, item); });
    weights.finish_filling();
  } else if (warp == X_LOADER) {
    await_previous_kernel();
    each_item(args, routes, [&](const Item& item) { gather_activations<ROUTED_TOKENS == 1 ? 1 : TOKENS>(args, routes, activations, item.group); });
    await_copies();
  } else {
    if (!DOWN && args.outputs.norm.squares) {
      for (int token = warp; token < args.router.token_count; token += WARPS) shared.scratch.token_scales[token] = token_scale(args.outputs.norm, token);
      sync_first<32 * WARPS>();
    }
    if (!DOWN && warp == 0) shared.scratch.routes.write_weights(args);
    // These warps write only after x has come, and so after the previous kernel.
    each_item(args, routes, [&](const Item& item) { compute(args, routes, shared, weights, activations, item, warp); });
  }
}
