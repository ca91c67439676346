// What small_gemm's items for experts share: the routes, and the gathering of x.
//
// Routes:  with ROUTED_TOKENS, at most so many, each block works them out from the logits, which saves two kernels.
//          Gate and up let down start only once the routes, or the logits, are finished. So down loads its weights
//          before it waits.
// Launch:  after the warps that multiply come one that gathers x, and one that loads W.
#pragma once
#if ROUTED_TOKENS
#include "experts/routing.cuh"
#endif

constexpr bool DOWN = EPILOGUE == STORE || EPILOGUE == ADD_NORM;
constexpr int LOADERS = 2, X_LOADER = WARPS, WEIGHT_LOADER = WARPS + 1, MOST_WEIGHT_STAGES = 16;
constexpr int X_STAGES = OCTETS == 1 ? 6 : CODE == TABLE4 && OCTETS > 2 ? 3 : 4;
using ActivationRing = Ring<X_STAGES, X_BYTES, WARPS, 32>;

#if ROUTED_TOKENS
struct OwnRoutes {
  static constexpr int PAIRS = ROUTED_TOKENS * SLOTS, ALL_WARPS = WARPS + LOADERS;
  Group groups[least(PAIRS, STACK + PAIRS / TOKENS)];
  int picks[PAIRS], pairs[PAIRS], totals[2];
  Sorter<true, TOKENS> sorter;

  // The whole block calls it.
  __device__ Routes find(const Args& args, int warp) {
    const Routes routes = {groups, pairs, totals};
    const Picker<ceil_div(ROUTED_TOKENS, ALL_WARPS)> picker(args.router, warp, ALL_WARPS);
    if (ROUTED_TOKENS > 1) sorter.clear();
    if (!DOWN) await_previous_kernel();
    if (DOWN) release_next_kernel();
    if (warp < args.router.token_count) picker.pick(args.router, picks);
    if (ROUTED_TOKENS > 1) __syncthreads(), sorter.sort(args.router, picks, routes);
    else if (warp == 0) list_pairs(args.router, picks, routes);
    __syncthreads();
    if (!DOWN) release_next_kernel();  // So late that down's loads queue behind ours.
    return routes;
  }

  __device__ void write_weights(const Args& args) const {
    for (int token = gridDim.x - 1 - blockIdx.x; token < args.router.token_count; token += gridDim.x) weigh(args.router, token, picks);
  }
};
#else
struct OwnRoutes {
  __device__ Routes find(const Args& args, int) {
    if (!DOWN) await_previous_kernel();
    release_next_kernel();
    __syncthreads();
    return args.experts.routes;
  }
  __device__ void write_weights(const Args&) const {}
};
#endif

// A stage's rows past the group's hold stale values, which reach only sums that are dropped.
template <int MOST_ROWS>
__device__ void gather_activations(const Args& args, const Routes& routes, ActivationRing& ring, const Group& group) {
  constexpr int VEC8S = 8 * TMA_TILES, ROWS_AT_ONCE = 32 / VEC8S, COPIES = ceil_div(MOST_ROWS, ROWS_AT_ONCE);
  const int vec8 = lane_id() % VEC8S, first = lane_id() / VEC8S;
  int starts[COPIES];
#pragma unroll
  for (int i = 0; i < COPIES; i++) {
    const int row = group.first_row + min(first + i * ROWS_AT_ONCE, group.count - 1);
    starts[i] = (DOWN || GATHERED ? row : routes.pairs[row] / SLOT_COUNT) * args.x.columns;
  }
  for (int k_block = 0; k_block < args.weights.k_blocks; k_block++) {
    uint8_t* stage = ring.begin_fill(0);
    const int column = k_block * Decoder::BLOCK_K + 8 * vec8 - args.weights.column_offset;
    const bool inside = uint32_t(column) < args.x.columns;
#pragma unroll
    for (int i = 0; i < COPIES; i++)
      if (const int row = first + i * ROWS_AT_ONCE; row < group.count)
        copy_16<true>(stage + tma_tiles_offset<TOKENS>(row, vec8), args.x.values + starts[i] + (inside ? column : 0), inside);
    ring.end_gather();
  }
}

// The scales and biases of a warp's rows, in `tiles` tiles at most. They are loaded before the mmas, which hide the wait.
class RowScales {
 public:
  __device__ RowScales(const Args& args, int expert, int first_tile, int tiles) {
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
      const int row = (expert * args.experts.tiles + first_tile) * TILE_ROWS + 8 * i + lane_id() / 4;
      scales[i] = CODE != DENSE && i / 2 < tiles ? args.weights.row_scales[row] : 1;
      bias[i] = args.weights.bias && i / 2 < tiles ? args.weights.bias[row] : 0;
    }
  }

  // In the order of an mma's sums.
  __device__ Run<float, 4> apply(const Sums (&sums)[CHAINS], int t, int octet, Run<float, 2> token_scales) const {
    Run<float, 4> y;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float sum = CHAINS == 1 ? sums[0][t][octet][i] : sums[0][t][octet][i] + sums[CHAINS - 1][t][octet][i];
      y[i] = fmaf(__fmul_rn(sum, scales[2 * t + i / 2]), token_scales[i % 2], bias[2 * t + i / 2]);
    }
    return y;
  }

 private:
  float scales[2 * TILES], bias[2 * TILES];
};

// Blocks take equal parts.
__device__ void prefetch_share(const uint8_t* bytes, uint32_t count) {
#if TMA
  const uint32_t each = ceil_div(count, 16 * gridDim.x) * 16, first = each * blockIdx.x;
  if (first < count) prefetch_bulk(bytes + first, min(each, count - first));
#endif
}

// The whole block calls it first.
__device__ Routes begin_block(const Args& args, OwnRoutes& own, SharedTable& table, int warp) {
#if TMA
  if (threadIdx.x == 32 * WEIGHT_LOADER) {
    prefetch_map(&args.maps.codes.map);
    if (Decoder::SIDE_BYTES > 0) prefetch_map(&args.maps.side.map);
    // Memory is idle until the routes are known.
    if (!DOWN) prefetch_share(args.experts.shared_gate_up, args.experts.shared_gate_up_bytes);
    if (!DOWN) prefetch_share(args.experts.shared_down, args.experts.shared_down_bytes);
  }
#endif
  table.fill(args.weights, blockDim.x);
  return own.find(args, warp);
}
