// matrix_product: y[t, n] = sum over k of x[t, k] * W[n, k], for many tokens and packed weights. sm_90 only.
//
// Shapes:  x [tokens, columns]; W in a decoder's layout, its first `lead` columns unused.
// Output:  by EPILOGUE, as in outputs.cuh but without ADD_NORM. STORE_FLOAT may cut the columns into `splits`
//          and writes [splits, tokens, out_stride], for a later kernel to add.
// Launch:  at most one block an SM. A block takes *items* in turn: 64 * WARPGROUPS rows by 64 * TOKEN_GROUPS tokens
//          by one split. A warpgroup decodes its rows into registers while the others keep the tensor cores busy.
// Order:   columns ascend within a split. The launcher picks the splits by the token count, so bits vary with it.
#include "tile_boxes.cuh"

struct Args {
  Boxed x;
  TileBoxes boxes;
  Weights weights;
  void* out;
  int splits;
  int out_stride;
};

constexpr int WARPS = 4 * WARPGROUPS, TOKENS = 64 * TOKEN_GROUPS;
constexpr int BOXES = Decoder::SPAN / 64, BOX_BYTES = TOKENS * BOX_ROW_BYTES;
using Slot = TileSlot<WARPS>;
constexpr int CHUNKS_AT_ONCE = WARPGROUPS * TOKEN_GROUPS > 4 ? 2 : CHUNKS;  // As registers allow.
constexpr int ROOM = SHARED_BYTES - 2048 - sizeof(SharedTable);

// Activations come from L2 and weights from farther, so weights get what room is left.
constexpr int ACTIVATION_SLOTS = least(6, ROOM / (BOXES * BOX_BYTES + Slot::BYTES));
using ActivationRing = Ring<ACTIVATION_SLOTS, BOXES * BOX_BYTES, WARPS>;
using WeightRing = Ring<least(16, (ROOM - ACTIVATION_SLOTS * BOXES * BOX_BYTES) / Slot::BYTES), Slot::BYTES, WARPS>;
struct Shared {
  ActivationRing::Storage activations;
  alignas(1024) WeightRing::Storage weights;
  SharedTable table;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && CODE != DENSE);

// Neighbouring items share their weights, so that those are read from memory once.
struct Item {
  int first_token, first_tile, split, first_span, end_span;
};

template <class Visit> __device__ void each_item(const Args& args, Visit visit) {
  const int across = ceil_div(args.x.rows, TOKENS), down = ceil_div(args.weights.rows, WARPS * TILE_ROWS);
  for (int index = blockIdx.x; index < across * down * args.splits; index += gridDim.x) {
    const int split = index / (across * down);
    visit(Item{index % across * TOKENS, index / across % down * WARPS, split, args.weights.spans * split / args.splits,
               args.weights.spans * (split + 1) / args.splits});
  }
}

__device__ void stream_weights(const Args& args, WeightRing& ring, const Item& item) {
  for (int span = item.first_span; span < item.end_span; span++) Slot::fill(ring, args.weights, args.boxes, item.first_tile, span, args.x.rows <= TOKENS);
}

__device__ void stream_activations(const Args& args, ActivationRing& ring, const Item& item) {
  for (int span = item.first_span; span < item.end_span; span++) {
    ring.copy_boxes<TOKENS, BOXES>(ring.begin_fill(BOXES * BOX_BYTES), args.x, item.first_token, span * Decoder::SPAN - args.weights.lead);
    ring.end_fill();
  }
}

// Stores 8 rows by 8 tokens, of which this lane has row g at tokens 2t and 2t + 1.
__device__ void store_transposed(const Args& args, int first_token, int first_row, int rows, float first, float second) {
  const uint32_t pair = transpose_matrix(pack(first, second));
  const int token = first_token + lane_id() / 4, row = first_row + lane_id() % 4 * 2;
  if (token < args.x.rows && row < rows)
    *reinterpret_cast<uint32_t*>(static_cast<Element*>(args.out) + int64_t(token) * args.out_stride + row) = pair;
}

__device__ void write(const Args& args, const Item& item, int tile, const float (&sum)[TOKENS / 8][4]) {
  const int row = tile * TILE_ROWS + lane_id() / 4;
  float row_scale[2] = {}, bias[2] = {};
#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (row + 8 * half >= args.weights.rows) continue;
    row_scale[half] = args.weights.row_scales[row + 8 * half];
    if (args.weights.bias && item.split == 0) bias[half] = args.weights.bias[row + 8 * half];
  }
#pragma unroll
  for (int octet = 0; octet < TOKENS / 8; octet++) {
    const int first_token = item.first_token + 8 * octet;
    float y[4];
#pragma unroll
    for (int i = 0; i < 4; i++) y[i] = fmaf(sum[octet][i], row_scale[i / 2], bias[i / 2]);
    if constexpr (EPILOGUE == STORE_FLOAT) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int token = first_token + lane_id() % 4 * 2 + i % 2, at = row + i / 2 * 8;
        if (token < args.x.rows && at < args.weights.rows)
          static_cast<float*>(args.out)[int64_t(item.split * args.x.rows + token) * args.out_stride + at] = y[i];
      }
    } else if constexpr (EPILOGUE == STORE) {
      store_transposed(args, first_token, tile * TILE_ROWS, args.weights.rows, y[0], y[1]);
      store_transposed(args, first_token, tile * TILE_ROWS + 8, args.weights.rows, y[2], y[3]);
    } else {
      store_transposed(args, first_token, tile * 8, args.weights.rows / 2, gated(y[0], y[2], EPILOGUE == GELU), gated(y[1], y[3], EPILOGUE == GELU));
    }
  }
}

__device__ void multiply(const Args& args, WeightRing& weights, ActivationRing& activations, const SharedTable& table,
                         const Item& item, int warp) {
  float sum[TOKENS / 8][4] = {};
  for (int span = item.first_span; span < item.end_span; span++) {
    const uint8_t *slot = weights.begin_read(), *boxes;
    const Span ours = Slot::span(slot, warp, table);
#pragma unroll
    for (int first = 0; first < CHUNKS; first += CHUNKS_AT_ONCE) {
      Operands a[CHUNKS_AT_ONCE];
#pragma unroll
      for (int i = 0; i < CHUNKS_AT_ONCE; i++) Decoder::decode<true>(ours, first + i, a[i]);
      pin(a);
      if (first == 0) boxes = activations.begin_read();
      pin(sum);
      begin_products();
#pragma unroll
      for (int i = 0; i < 2 * CHUNKS_AT_ONCE; i++) {
        const int step = 2 * first + i;
        const int offset = step / 4 * BOX_BYTES + step % 4 * 32;
#pragma unroll
        for (int token = 0; token < TOKENS; token += 128)
          if (token + 128 <= TOKENS) warpgroup_mma<128>(sum + token / 8, a[i / 2][i % 2], boxes, offset + token * BOX_ROW_BYTES);
          else warpgroup_mma<64>(sum + token / 8, a[i / 2][i % 2], boxes, offset + token * BOX_ROW_BYTES);
      }
      finish_products();
      pin(sum);
    }
    weights.end_read();
    activations.end_read();
  }
  write(args, item, item.first_tile + warp, sum);
}

KERNEL(matrix_product, 32 * WARPS + 64, 1) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  shared.table.fill(args.weights, blockDim.x);
  ActivationRing activations(shared.activations);
  WeightRing weights(shared.weights);
  release_next_kernel();
  const int warp = warp_id();
  if (warp == WARPS) return each_item(args, [&](const Item& item) { stream_weights(args, weights, item); });
  await_previous_kernel();
  if (warp == WARPS + 1) return each_item(args, [&](const Item& item) { stream_activations(args, activations, item); });
  each_item(args, [&](const Item& item) { multiply(args, weights, activations, shared.table, item, warp); });
}
