// gemm: y[t, n] = sum over k of x[t, k] * W[n, k], for many tokens. sm_90 only.
//
// Shapes:  x [tokens, columns]; W in a decoder's layout, its first `column_offset` columns unused.
//          With ROUNDED, x and W are both E4M3, and x has a scale for each token.
// Output:  by EPILOGUE, as in epilogue.cuh but without ADD_NORM. STORE_FLOAT may cut the columns into `splits`
//          and writes [splits, tokens, out_stride], for a later kernel to add.
// Launch:  at most one block an SM. A block takes *items* in turn: 64 * WARPGROUPS rows by 64 * TOKEN_GROUPS tokens
//          by one split. CLUSTER_BLOCKS neighbouring blocks have the same tokens, and each loads its part of x for all.
//          After the warpgroups come a warp that loads W, one that loads x, and two that write the outputs.
// EXPERTS: W stacks experts, x has the rows of routes.cuh, and an item's tokens are a group. It takes as many
//          token groups as it needs.
// Order:   columns ascend within a split. The launcher picks the splits by the token count, so bits vary with it.
#include "experts/routes.cuh"
#include "matmul/weight_stage.cuh"

struct Args {
  TmaMatrix x;
  WeightMaps maps;
  Weights weights;
  const float* token_scales;
  void* out;
  int splits;
  int out_stride;
  ExpertMatmul experts;
};

constexpr int WARPS = 4 * WARPGROUPS, WRITERS = 2, TOKENS = 64 * TOKEN_GROUPS;
constexpr bool DIRECT = CODE == DENSE || ROUNDED;  // The tensor cores read W as it lies, with no decoding.
constexpr int TMA_TILES = DIRECT ? 1 : Decoder::BLOCK_K / 64, TMA_TILE_BYTES = TOKENS * TMA_ROW_BYTES;
// Where sums and decoded weights would not fit in an even share of the registers, the last four warps give theirs up.
constexpr bool CROWDED = !DIRECT && WARPGROUPS * TOKEN_GROUPS > 4;
constexpr int EVEN_REGISTERS = 512 / (WARPGROUPS + 1) / 8 * 8, FEW_REGISTERS = 32;
constexpr int MANY_REGISTERS = (EVEN_REGISTERS * (WARPGROUPS + 1) - FEW_REGISTERS) / WARPGROUPS / 8 * 8;
constexpr int CHUNKS_AT_ONCE = (EXPERTS ? EVEN_REGISTERS : MANY_REGISTERS) - TOKENS / 2 < 72 ? 1 : 2;
using Stage = WeightStage<WARPS>;
template <int USED> using Sums = float[USED / 8][4];  // Of so many of an item's tokens.

// Outputs leave through a ring, so that the tensor cores need not wait for memory. A stage has 64 tokens of each
// vec8 of outputs.
constexpr int WARP_VEC8S = EPILOGUE == STORE_FLOAT ? 0 : EPILOGUE == STORE ? 2 : 1, VEC8S = WARPS * WARP_VEC8S, VEC8_STRIDE = 65 * 16;
using OutputRing = Ring<least(TOKEN_GROUPS, 32 / most(1, VEC8S)), most(16, VEC8S * VEC8_STRIDE), WRITERS, 32 * WARPS>;

// Activations come from L2 and weights from farther, so weights get what room is left.
constexpr int ROOM = SHARED_BYTES - 2048 - sizeof(OutputRing::Storage) - sizeof(SharedTable);
constexpr int ACTIVATION_STAGES = least(6, TMA_TILES * ROOM / (TMA_TILES * TMA_TILE_BYTES + Stage::BYTES));
using ActivationRing = Ring<ACTIVATION_STAGES, TMA_TILE_BYTES, WARPS, 0, CLUSTER_BLOCKS>;
using WeightRing = Ring<least(16, (ROOM - ACTIVATION_STAGES * TMA_TILE_BYTES) / Stage::BYTES), Stage::BYTES, WARPS>;
struct Shared {
  ActivationRing::Storage activations;
  alignas(1024) WeightRing::Storage weights;
  OutputRing::Storage outputs;
  SharedTable table;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Neighbouring items share their weights, so that those are read from memory once.
struct Item {
  int first_token, first_tile, split, first_k_block, end_k_block;
  int tokens = TOKENS, own_tile = first_tile;  // Of a group: how many it has, and the first tile within its expert.
};

template <class Visit> __device__ void each_item(const Args& args, Visit visit) {
  if constexpr (EXPERTS) {
    const int down = ceil_div(args.experts.tiles, CLUSTER_BLOCKS * WARPS), items = args.experts.routes.totals[0] * down;
    for (int index = blockIdx.x / CLUSTER_BLOCKS; index < items; index += gridDim.x / CLUSTER_BLOCKS) {
      const Group group = args.experts.routes.groups[index / down];
      const int tile = (index % down * CLUSTER_BLOCKS + blockIdx.x % CLUSTER_BLOCKS) * WARPS;
      visit(Item{group.first_row, group.expert * args.experts.tiles + tile, 0, 0, args.weights.k_blocks, group.count, tile});
    }
    return;
  }
  const int across = ceil_div(args.x.rows, TOKENS), down = ceil_div(args.weights.rows, CLUSTER_BLOCKS * WARPS * TILE_ROWS);
  for (int index = blockIdx.x / CLUSTER_BLOCKS; index < across * down * args.splits; index += gridDim.x / CLUSTER_BLOCKS) {
    const int split = index / (across * down), first_tile = (index / across % down * CLUSTER_BLOCKS + blockIdx.x % CLUSTER_BLOCKS) * WARPS;
    visit(Item{index % across * TOKENS, first_tile, split, args.weights.k_blocks * split / args.splits,
               args.weights.k_blocks * (split + 1) / args.splits});
  }
}

__device__ void stream_weights(const Args& args, WeightRing& ring, const Item& item) {
  const bool once = EXPERTS ? item.tokens < TOKENS : args.x.rows <= TOKENS;
  for (int k_block = item.first_k_block; k_block < item.end_k_block; k_block++) Stage::fill(ring, args.weights, args.maps, item.first_tile, k_block, once);
}

__device__ void stream_activations(const Args& args, ActivationRing& ring, const Item& item) {
  for (int tma_tile = item.first_k_block * TMA_TILES; tma_tile < item.end_k_block * TMA_TILES; tma_tile++) {
    constexpr int AT_ONCE = EXPERTS ? 64 : TOKENS;
    uint8_t* stage = ring.begin_fill(ceil_div(item.tokens, AT_ONCE) * AT_ONCE * TMA_ROW_BYTES);
    for (int first = 0; first < item.tokens; first += AT_ONCE)
      ring.multicast_tma_tile<AT_ONCE>(stage + first * TMA_ROW_BYTES, args.x, item.first_token + first, 64 * tma_tile - args.weights.column_offset);
    ring.end_fill();
  }
}

// One group of wgmmas is always running, while the next is decoded or waited for. So a stage is released one late.
template <int USED>
__device__ void multiply(Sums<USED>& sums, WeightRing& weights, ActivationRing& activations, const SharedTable& table, const Item& item, int warp) {
  constexpr int GROUPS = DIRECT ? 1 : CHUNKS / CHUNKS_AT_ONCE, STEPS = 4 * TMA_TILES / GROUPS;
  Operands a[2][CHUNKS_AT_ONCE] = {};
  pin(sums);
  for (int k_block = item.first_k_block; k_block < item.end_k_block; k_block++) {
    const uint8_t *stage = weights.begin_read(), *tma_tile;
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      const int first_step = group * STEPS % 4;
      if constexpr (!DIRECT) {
#pragma unroll
        for (int i = 0; i < CHUNKS_AT_ONCE; i++) Decoder::decode<true>(Stage::k_block(stage, warp, table), group * CHUNKS_AT_ONCE + i, a[group % 2][i]);
        pin(a[group % 2]);
        if (group + 1 == GROUPS) weights.end_read();
      }
      if (first_step == 0) tma_tile = activations.begin_read(), activations.advance();
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < STEPS; step++)
        if constexpr (DIRECT) wgmma_from_shared<USED, ROUNDED>(sums, stage + warp / 4 * 64 * TMA_ROW_BYTES, tma_tile, 32 * step);
        else wgmma<USED>(sums, a[group % 2][step / 2][step % 2], tma_tile, 32 * (first_step + step));
      wgmma_commit();
      wgmma_wait<1>();
      if (DIRECT) weights.advance();
      if (first_step == 0 && (group > 0 || k_block > item.first_k_block)) {
        activations.release(2);
        if (DIRECT) weights.release(2);
      }
    }
  }
  wgmma_wait();
  pin(sums);
  activations.release(1);
  if (DIRECT) weights.release(1);
}

// What turns a warp's sums into outputs. It is loaded before the wgmmas, which hide the wait.
struct Finisher {
  float row_scales[2] = {1, 1}, bias[2] = {}, token_scales[TOKENS / 32] = {};
  const int row;

  __device__ Finisher(const Args& args, const Item& item, int warp) : row((item.first_tile + warp) * TILE_ROWS + lane_id() / 4) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (row + 8 * half >= args.weights.rows) continue;
      if (CODE != DENSE) row_scales[half] = args.weights.row_scales[row + 8 * half];
      if (args.weights.bias && item.split == 0) bias[half] = args.weights.bias[row + 8 * half];
    }
#pragma unroll
    for (int i = 0; i < ROUNDED * TOKENS / 32; i++) token_scales[i] = args.token_scales[min(item.first_token + 32 * i + lane_id(), args.x.rows - 1)];
  }

  // Rows g and g + 8, each at the octet's tokens 2t and 2t + 1.
  __device__ Run<float, 4> outputs(const float (*sums)[4], int octet) const {
    Run<float, 4> y;
#pragma unroll
    for (int next = 0; next < 2; next++) {
      const float scale = ROUNDED ? __shfl_sync(ALL_LANES, token_scales[octet / 4], octet % 4 * 8 + lane_id() % 4 * 2 + next) : 1;
#pragma unroll
      for (int half = 0; half < 2; half++) y[2 * half + next] = fmaf(sums[octet][2 * half + next] * scale, row_scales[half], bias[half]);
    }
    return y;
  }

  __device__ void store_floats(const Args& args, const Item& item, const float (*sums)[4]) const {
    const int first_token = item.first_token + lane_id() % 4 * 2;
    float* out = static_cast<float*>(args.out) + int64_t(item.split * args.x.rows + first_token) * args.out_stride + row;
#pragma unroll
    for (int octet = 0; octet < TOKENS / 8; octet++) {
      const auto y = outputs(sums, octet);
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (const int token = 8 * octet + i % 2; first_token + token < args.x.rows && row + i / 2 * 8 < args.weights.rows)
          out[token * args.out_stride + i / 2 * 8] = y[i];
    }
  }

  template <int USED> __device__ void stage_outputs(const Args& args, OutputRing& ring, const Sums<USED>& sums, int warp) const {
#pragma unroll
    for (int group = 0; group < USED / 64; group++) {
      uint32_t* words = reinterpret_cast<uint32_t*>(ring.begin_fill(0) + warp * WARP_VEC8S * VEC8_STRIDE) + lane_id();
#pragma unroll
      for (int octet = 0; octet < 8; octet++) {
        auto y = outputs(sums, 8 * group + octet);
        if (EPILOGUE != STORE) y[0] = activated<EPILOGUE>(args.experts, y[0], y[2]), y[1] = activated<EPILOGUE>(args.experts, y[1], y[3]);
#pragma unroll
        for (int vec8 = 0; vec8 < WARP_VEC8S; vec8++)
          words[vec8 * VEC8_STRIDE / 4 + 32 * octet] = transpose_matrix(pack(y[2 * vec8], y[2 * vec8 + 1]));
      }
      ring.end_fill();
    }
  }
};

__device__ void write_staged(const Args& args, OutputRing& ring, const Item& item, int thread) {
  constexpr int ACROSS = most(1, VEC8S);
  constexpr bool BY_PAIR = EXPERTS && EPILOGUE == STORE;
  const int first_vec8 = item.own_tile * WARP_VEC8S, end_token = EXPERTS ? item.first_token + item.tokens : args.x.rows;
  const int vec8s = (EXPERTS ? args.experts.tiles * WARP_VEC8S : ceil_div(args.weights.rows * WARP_VEC8S, TILE_ROWS)) - first_vec8;
  for (int first_token = item.first_token; first_token < item.first_token + item.tokens; first_token += 64) {
    // A thread's tokens are all in one half of the stage, and lane i has the pair of that half's token i.
    const int pair = BY_PAIR ? args.experts.routes.pairs[min(first_token + thread, end_token - 1)] : 0;
    const uint8_t* stage = ring.begin_read();
    Element* out = static_cast<Element*>(args.out) + int64_t(BY_PAIR ? 0 : first_token) * args.out_stride + 8 * first_vec8;
#pragma unroll 2
    for (int first = 0; first < 64 * VEC8S; first += 32 * WRITERS) {
      const int index = BY_PAIR ? thread / 32 * 32 * VEC8S + first / WRITERS + thread % 32 : first + thread;
      const int token = index / ACROSS, vec8 = index % ACROSS, row = BY_PAIR ? __shfl_sync(ALL_LANES, pair, token % 32) : token;
      const auto values = Elements<8>::load(stage + vec8 * VEC8_STRIDE + 16 * token);
      if (first_token + token < end_token && vec8 < vec8s) values.store(out + row * args.out_stride + 8 * vec8);
    }
    ring.end_read();
  }
}

// With the fewest token groups that hold the item's tokens. Given this choice, the compiler lets wgmmas overlap only if
// their registers fit an even share, without take_registers.
template <int USED = TOKENS>
__device__ void compute(const Args& args, WeightRing& weights, ActivationRing& activations, OutputRing& outputs, const SharedTable& table, const Item& item, int warp) {
  if constexpr (EXPERTS && USED > 64)
    if (item.tokens <= USED - 64) return compute<USED - 64>(args, weights, activations, outputs, table, item, warp);
  const Finisher finisher(args, item, warp);
  Sums<USED> sums = {};
  multiply<USED>(sums, weights, activations, table, item, warp);
  if constexpr (EPILOGUE == STORE_FLOAT) finisher.store_floats(args, item, sums);
  else finisher.stage_outputs<USED>(args, outputs, sums, warp);
}

CLUSTER_KERNEL(gemm, 32 * WARPS + 128, CLUSTER_BLOCKS) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  shared.table.fill(args.weights, blockDim.x);
  ActivationRing activations(shared.activations);
  WeightRing weights(shared.weights);
  OutputRing outputs(shared.outputs);
  if (CLUSTER_BLOCKS > 1) sync_cluster();
  release_next_kernel();
  const int warp = warp_id();
  if (warp < WARPS) {
    if constexpr (CROWDED) take_registers<MANY_REGISTERS>();
    await_previous_kernel();
    each_item(args, [&](const Item& item) { compute(args, weights, activations, outputs, shared.table, item, warp); });
  } else {
    if constexpr (CROWDED) give_up_registers<FEW_REGISTERS>();
    if (EXPERTS) await_previous_kernel();
    if (warp == WARPS) return each_item(args, [&](const Item& item) { stream_weights(args, weights, item); });
    prefetch_map(&args.x.map);
    await_previous_kernel();
    if (warp == WARPS + 1) {
      each_item(args, [&](const Item& item) { stream_activations(args, activations, item); });
      activations.finish_filling();
    } else if (VEC8S) {
      each_item(args, [&](const Item& item) { write_staged(args, outputs, item, threadIdx.x - 32 * (WARPS + 2)); });
    }
  }
}
