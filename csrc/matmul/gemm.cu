// gemm: y[t, n] = sum over k of x[t, k] * W[n, k], for many tokens. sm_90 only.
//
// Shapes:  x [tokens, columns]; W in a decoder's layout, its first `lead` columns unused.
//          With ROUNDED, x and W are both E4M3, and x has a scale for each token.
// Output:  by EPILOGUE, as in epilogue.cuh but without ADD_NORM. STORE_FLOAT may cut the columns into `splits`
//          and writes [splits, tokens, out_stride], for a later kernel to add.
// Launch:  at most one block an SM. A block takes *items* in turn: 64 * WARPGROUPS rows by 64 * TOKEN_GROUPS tokens
//          by one split. SHARERS neighbouring blocks have the same tokens, and each loads its part of x for all.
//          After the warpgroups come a warp that loads W, one that loads x, and two that write the outputs.
// Order:   columns ascend within a split. The launcher picks the splits by the token count, so bits vary with it.
#include "matmul/weight_stage.cuh"

struct Args {
  Boxed x;
  TileBoxes boxes;
  Weights weights;
  const float* token_scales;
  void* out;
  int splits;
  int out_stride;
};

constexpr int WARPS = 4 * WARPGROUPS, WRITERS = 2, TOKENS = 64 * TOKEN_GROUPS;
constexpr bool DIRECT = CODE == DENSE || ROUNDED;  // The tensor cores read W as it lies, with no decoding.
constexpr int BOXES = DIRECT ? 1 : Decoder::SPAN / 64, BOX_BYTES = TOKENS * BOX_ROW_BYTES;
// Where sums and decoded weights would not fit in an even share of the registers, the last four warps give theirs up.
constexpr bool CROWDED = !DIRECT && WARPGROUPS * TOKEN_GROUPS > 4;
constexpr int FEW_REGISTERS = 32, MANY_REGISTERS = (512 / (WARPGROUPS + 1) / 8 * 8 * (WARPGROUPS + 1) - FEW_REGISTERS) / WARPGROUPS / 8 * 8;
constexpr int CHUNKS_AT_ONCE = MANY_REGISTERS - TOKENS / 2 < 72 ? 1 : 2;
using Slot = TileSlot<WARPS>;
using Sums = float[TOKENS / 8][4];

// Outputs leave through a ring, so that the tensor cores need not wait for memory. A slot has 64 tokens of each
// *piece* of 8 outputs.
constexpr int WARP_PIECES = EPILOGUE == STORE_FLOAT ? 0 : EPILOGUE == STORE ? 2 : 1, PIECES = WARPS * WARP_PIECES, PIECE_BYTES = 65 * 16;
using OutputRing = Ring<least(TOKEN_GROUPS, 32 / most(1, PIECES)), most(16, PIECES * PIECE_BYTES), WRITERS, 32 * WARPS>;

// Activations come from L2 and weights from farther, so weights get what room is left.
constexpr int ROOM = SHARED_BYTES - 2048 - sizeof(OutputRing::Storage) - sizeof(SharedTable);
constexpr int ACTIVATION_SLOTS = least(6, BOXES * ROOM / (BOXES * BOX_BYTES + Slot::BYTES));
using ActivationRing = Ring<ACTIVATION_SLOTS, BOX_BYTES, WARPS, 0, SHARERS>;
using WeightRing = Ring<least(16, (ROOM - ACTIVATION_SLOTS * BOX_BYTES) / Slot::BYTES), Slot::BYTES, WARPS>;
struct Shared {
  ActivationRing::Storage activations;
  alignas(1024) WeightRing::Storage weights;
  OutputRing::Storage outputs;
  SharedTable table;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Neighbouring items share their weights, so that those are read from memory once.
struct Item {
  int first_token, first_tile, split, first_span, end_span;
};

template <class Visit> __device__ void each_item(const Args& args, Visit visit) {
  const int across = ceil_div(args.x.rows, TOKENS), down = ceil_div(args.weights.rows, SHARERS * WARPS * TILE_ROWS);
  for (int index = blockIdx.x / SHARERS; index < across * down * args.splits; index += gridDim.x / SHARERS) {
    const int split = index / (across * down), first_tile = (index / across % down * SHARERS + blockIdx.x % SHARERS) * WARPS;
    visit(Item{index % across * TOKENS, first_tile, split, args.weights.spans * split / args.splits,
               args.weights.spans * (split + 1) / args.splits});
  }
}

__device__ void stream_weights(const Args& args, WeightRing& ring, const Item& item) {
  for (int span = item.first_span; span < item.end_span; span++) Slot::fill(ring, args.weights, args.boxes, item.first_tile, span, args.x.rows <= TOKENS);
}

__device__ void stream_activations(const Args& args, ActivationRing& ring, const Item& item) {
  for (int box = item.first_span * BOXES; box < item.end_span * BOXES; box++) {
    ring.copy_shared_box<TOKENS>(ring.begin_fill(BOX_BYTES), args.x, item.first_token, 64 * box - args.weights.column_offset);
    ring.end_fill();
  }
}

// One group of products is always running, while the next is decoded or waited for. So a slot is released one late.
__device__ void multiply(Sums& sums, WeightRing& weights, ActivationRing& activations, const SharedTable& table, const Item& item, int warp) {
  constexpr int GROUPS = DIRECT ? 1 : CHUNKS / CHUNKS_AT_ONCE, STEPS = 4 * BOXES / GROUPS;
  Operands a[2][CHUNKS_AT_ONCE] = {};
  pin(sums);
  for (int span = item.first_span; span < item.end_span; span++) {
    const uint8_t *slot = weights.begin_read(), *box;
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
      const int first_step = group * STEPS % 4;
      if constexpr (!DIRECT) {
#pragma unroll
        for (int i = 0; i < CHUNKS_AT_ONCE; i++) Decoder::decode<true>(Slot::span(slot, warp, table), group * CHUNKS_AT_ONCE + i, a[group % 2][i]);
        pin(a[group % 2]);
        if (group + 1 == GROUPS) weights.end_read();
      }
      if (first_step == 0) box = activations.begin_read(), activations.advance();
      begin_products();
#pragma unroll
      for (int step = 0; step < STEPS; step++)
        if constexpr (DIRECT) warpgroup_mma_of_boxes<TOKENS, ROUNDED>(sums, slot + warp / 4 * 64 * BOX_ROW_BYTES, box, 32 * step);
        else warpgroup_mma<TOKENS>(sums, a[group % 2][step / 2][step % 2], box, 32 * (first_step + step));
      end_products();
      await_products<1>();
      if (DIRECT) weights.advance();
      if (first_step == 0 && (group > 0 || span > item.first_span)) {
        activations.release(2);
        if (DIRECT) weights.release(2);
      }
    }
  }
  await_products();
  pin(sums);
  activations.release(1);
  if (DIRECT) weights.release(1);
}

// What turns a warp's sums into outputs. It is loaded before the products, which hide the wait.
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
  __device__ Run<float, 4> outputs(const Sums& sums, int octet) const {
    Run<float, 4> y;
#pragma unroll
    for (int next = 0; next < 2; next++) {
      const float scale = ROUNDED ? __shfl_sync(ALL_LANES, token_scales[octet / 4], octet % 4 * 8 + lane_id() % 4 * 2 + next) : 1;
#pragma unroll
      for (int half = 0; half < 2; half++) y[2 * half + next] = fmaf(sums[octet][2 * half + next] * scale, row_scales[half], bias[half]);
    }
    return y;
  }

  __device__ void store_floats(const Args& args, const Item& item, const Sums& sums) const {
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

  __device__ void stage(OutputRing& ring, const Sums& sums, int warp) const {
#pragma unroll
    for (int group = 0; group < TOKEN_GROUPS; group++) {
      uint32_t* words = reinterpret_cast<uint32_t*>(ring.begin_fill(0) + warp * WARP_PIECES * PIECE_BYTES) + lane_id();
#pragma unroll
      for (int octet = 0; octet < 8; octet++) {
        auto y = outputs(sums, 8 * group + octet);
        if (EPILOGUE != STORE) y[0] = gated(y[0], y[2], EPILOGUE == GELU), y[1] = gated(y[1], y[3], EPILOGUE == GELU);
#pragma unroll
        for (int piece = 0; piece < WARP_PIECES; piece++)
          words[piece * PIECE_BYTES / 4 + 32 * octet] = transpose_matrix(pack(y[2 * piece], y[2 * piece + 1]));
      }
      ring.end_fill();
    }
  }
};

__device__ void write_staged(const Args& args, OutputRing& ring, const Item& item, int thread) {
  constexpr int ACROSS = most(1, PIECES);
  const int first_piece = item.first_tile * WARP_PIECES, pieces = ceil_div(args.weights.rows * WARP_PIECES, TILE_ROWS) - first_piece;
  for (int first_token = item.first_token; first_token < item.first_token + TOKENS; first_token += 64) {
    const uint8_t* slot = ring.begin_read();
    Element* out = static_cast<Element*>(args.out) + int64_t(first_token) * args.out_stride + 8 * first_piece;
#pragma unroll 2
    for (int first = 0; first < 64 * PIECES; first += 32 * WRITERS) {
      const int token = (first + thread) / ACROSS, piece = (first + thread) % ACROSS;
      const auto values = Elements<8>::load(slot + piece * PIECE_BYTES + 16 * token);
      if (first_token + token < args.x.rows && piece < pieces) values.store(out + token * args.out_stride + 8 * piece);
    }
    ring.end_read();
  }
}

CLUSTER_KERNEL(gemm, 32 * WARPS + 128, SHARERS) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  shared.table.fill(args.weights, blockDim.x);
  ActivationRing activations(shared.activations);
  WeightRing weights(shared.weights);
  OutputRing outputs(shared.outputs);
  if (SHARERS > 1) sync_cluster();
  release_next_kernel();
  const int warp = warp_id();
  if (warp < WARPS) {
    if constexpr (CROWDED) take_registers<MANY_REGISTERS>();
    await_previous_kernel();
    each_item(args, [&](const Item& item) {
      const Finisher finisher(args, item, warp);
      Sums sums = {};
      multiply(sums, weights, activations, shared.table, item, warp);
      if constexpr (EPILOGUE == STORE_FLOAT) finisher.store_floats(args, item, sums);
      else finisher.stage(outputs, sums, warp);
    });
  } else {
    if constexpr (CROWDED) give_up_registers<FEW_REGISTERS>();
    if (warp == WARPS) return each_item(args, [&](const Item& item) { stream_weights(args, weights, item); });
    prefetch_map(&args.x.map);
    await_previous_kernel();
    if (warp == WARPS + 1) {
      each_item(args, [&](const Item& item) { stream_activations(args, activations, item); });
      activations.finish_filling();
    } else if (PIECES) {
      each_item(args, [&](const Item& item) { write_staged(args, outputs, item, threadIdx.x - 32 * (WARPS + 2)); });
    }
  }
}
