// batch_product: vector_product's sums, bit for bit, for 9 to 32 tokens.
//
// With so many tokens, reading x again for every few rows would cost more than reading W. So here the warps have
// different rows and share x, and a short matrix is spread over the SMs by its columns.
// Shapes:  x [tokens, columns]; partials [strands, tokens, 16 * tiles].
// Output:  see outputs.cuh. With SPLIT it is the partials instead, for finish_product.
// Launch:  half of each SM. A block takes *items* in turn: one of `groups` runs of tiles, TILES to a warp, and with
//          SPLIT only one strand of it.
// Order:   as in vector_product.
#include "outputs.cuh"
#include "tile_boxes.cuh"

struct Args {
  Boxed x;
  TileBoxes boxes;
  Weights weights;
  Outputs outputs;
  float* partials;
  int groups;
};

constexpr int TOKENS = 8 * OCTETS, BOXES = Decoder::SPAN / 64, X_BYTES = BOXES * TOKENS * BOX_ROW_BYTES, X_SLOTS = 3;
using WeightSlot = TileSlot<WARPS * TILES>;
struct Scratch {
  SharedTable table;
  Run<float, 4> turned[SPLIT ? 1 : WARPS][32];
  float token_scales[TOKENS];
  uint64_t scales_found;
};
constexpr int WEIGHT_SLOTS = least(12, (SHARED_BYTES / 1024 * 1024 - X_SLOTS * X_BYTES - sizeof(Scratch) - 1280) / WeightSlot::BYTES);
using ActivationRing = Ring<X_SLOTS, X_BYTES, WARPS>;
using WeightRing = Ring<WEIGHT_SLOTS, WeightSlot::BYTES, WARPS>;
struct Shared {
  ActivationRing::Storage activations;
  alignas(1024) WeightRing::Storage weights;
  Scratch scratch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Walks over a block's spans: by item, then by strand.
struct Cursor {
  const Args& args;
  int item = blockIdx.x, strands = min(STRANDS, args.weights.spans), items = args.groups * (SPLIT ? strands : 1);
  int first_tile, tiles, span;

  __device__ explicit Cursor(const Args& args) : args(args) { begin_item(); }
  __device__ bool done() const { return item >= items; }
  __device__ int strand() const { return span % STRANDS; }
  __device__ bool ends_strand() const { return span + STRANDS >= args.weights.spans; }
  __device__ bool ends_item() const { return ends_strand() && (SPLIT || strand() + 1 == strands); }

  __device__ void advance() {
    if (ends_item()) item += gridDim.x, begin_item();
    else span = ends_strand() ? strand() + 1 : span + STRANDS;
  }

  __device__ void begin_item() {
    const int all_tiles = ceil_div(args.weights.rows, TILE_ROWS), group = SPLIT ? item / strands : item;
    const int each = all_tiles / args.groups, extra = all_tiles % args.groups;
    first_tile = group * each + min(group, extra), tiles = each + (group < extra), span = SPLIT ? item % strands : 0;
  }
};

__device__ void load_weights(const Args& args, WeightRing& ring, Cursor& at) {
  if (at.done()) return;
  ring.limit_in_flight<Decoder::IN_FLIGHT_BYTES>();
  WeightSlot::fill(ring, args.weights, args.boxes, at.first_tile, at.span, true);
  at.advance();
}

__device__ void find_token_scales(const Outputs& outputs, Scratch& scratch, int octet) {
  float scales[8];
  token_scales(outputs, 8 * octet, scales);
#pragma unroll
  for (int i = 0; i < 8; i++) scratch.token_scales[8 * octet + i] = scales[i];
  __syncwarp();
  if (lane_id() == 0) barrier_arrive(&scratch.scales_found);
}

// The weights run ahead of x by as much as their ring is longer, and do not wait for the previous kernel.
// This warp has time to spare, so it also finds the tokens' scales, now and then an octet, but all before an item can end.
__device__ void stream(const Args& args, WeightRing& weights, ActivationRing& activations, Scratch& scratch) {
  Cursor ahead(args);
  for (int i = 0; i < WEIGHT_SLOTS; i++) load_weights(args, weights, ahead);
  await_previous_kernel();
  int step = 0, octet = SPLIT ? OCTETS : 0;
  for (Cursor at(args); !at.done() || !ahead.done(); step++) {
    if (step >= least(X_SLOTS, WEIGHT_SLOTS)) load_weights(args, weights, ahead);
    if (at.done()) continue;
    activations.copy_boxes<TOKENS, BOXES>(activations.begin_fill(X_BYTES), args.x, 0, at.span * Decoder::SPAN - args.weights.lead);
    activations.end_fill();
    while (octet < OCTETS && (2 * octet + X_SLOTS <= step || at.ends_item())) find_token_scales(args.outputs, scratch, octet++);
    at.advance();
  }
  weights.finish_filling();
}

// Column c of an mma has this token of its octet, so that neighbouring lanes read different banks of a box.
__device__ int token_of(int column) { return column / 2 + column % 2 * 4; }

using Sums = float[TILES][OCTETS][4];

__device__ void multiply(Sums& sums, const uint8_t* slot, const uint8_t* boxes, const SharedTable& table, int warp) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    Operands a[TILES];
#pragma unroll
    for (int t = 0; t < TILES; t++) Decoder::decode<false>(WeightSlot::span(slot, warp * TILES + t, table), chunk, a[t]);
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const auto x = Elements<8>::load(boxes + 8 * octet * BOX_ROW_BYTES + boxes_offset<TOKENS>(token_of(lane_id() / 4), 4 * chunk + lane_id() % 4));
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) mma(sums[i % TILES][octet], a[i % TILES][i / TILES], x.pairs[i / TILES * 2], x.pairs[i / TILES * 2 + 1]);
    }
  }
}

__device__ void store_partials(const Args& args, const Cursor& at, const Sums& sums, int warp) {
  const int width = ceil_div(args.weights.rows, TILE_ROWS) * TILE_ROWS, first_token = token_of(lane_id() % 4 * 2);
  float* first = args.partials + int64_t(at.strand() * args.x.rows + first_token) * width +
                 (at.first_tile + warp * TILES) * TILE_ROWS + lane_id() / 4;
#pragma unroll
  for (int i = 0; i < 4 * OCTETS * TILES; i++) {
    const int t = i / 4 / OCTETS, octet = i / 4 % OCTETS, token = 8 * octet + token_of(i % 2);
    if (warp * TILES + t < at.tiles && first_token + token < args.x.rows)
      first[token * width + t * TILE_ROWS + i % 4 / 2 * 8] = sums[t][octet][i % 4];
  }
}

// Each octet is turned in shared memory, so that a lane gets four rows of one token.
__device__ void write_outputs(const Outputs& outputs, const Cursor& at, const Sums& sums, Scratch& scratch, int warp) {
  barrier_wait(&scratch.scales_found, 0);
  float* turned = scratch.turned[warp][0].values;
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    const int tile = warp * TILES + t;
    Output<4> all[OCTETS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      all[octet] = {outputs, 8u * octet + lane_id() / 4, (at.first_tile + tile) * TILE_ROWS + lane_id() % 4 * 4u, tile < at.tiles};
      all[octet].read_inputs(outputs);
    }
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const Output<4>& output = all[octet];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; i++) turned[token_of(lane_id() % 4 * 2 + i % 2) * TILE_ROWS + lane_id() / 4 + i / 2 * 8] = sums[t][octet][i];
      __syncwarp();
      output.write(outputs, scratch.turned[warp][lane_id()], output.adapted(outputs, Adapter::of(outputs.low_rank, output.token, LOW_RANK && output.live)),
                   scratch.token_scales[output.token]);
    }
  }
}

CHAINED_KERNEL(batch_product, 32 * WARPS + 32) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  if (threadIdx.x == 0) barrier_init(&shared.scratch.scales_found, OCTETS);
  ActivationRing activations(shared.activations);
  WeightRing weights(shared.weights);
  release_next_kernel();
  const int warp = warp_id();
  if (warp == WARPS) return stream(args, weights, activations, shared.scratch);

  shared.scratch.table.fill(args.weights, 32 * WARPS);
  if (CODE == TABLE4) sync_first<32 * WARPS>();
  await_previous_kernel();
  for (Cursor at(args); !at.done();) {
    if (!SPLIT && CODE != DENSE && threadIdx.x < 2 * at.tiles) prefetch(args.outputs.row_scales + at.first_tile * TILE_ROWS + 8 * threadIdx.x);
    Sums total = {};
    for (bool more = true; more;) {
      Sums sums = {};
      for (;; at.advance()) {
        const uint8_t *slot = weights.begin_read(), *boxes = activations.begin_read();
        if (warp * TILES < at.tiles) multiply(sums, slot, boxes, shared.scratch.table, warp);
        weights.end_read(), activations.end_read();
        if (at.ends_strand()) break;
      }
#pragma unroll
      for (int i = 0; i < 4 * OCTETS * TILES; i++) total[i / 4 / OCTETS][i / 4 % OCTETS][i % 4] += sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4];
      more = !SPLIT && !at.ends_item();
      if (SPLIT) store_partials(args, at, total, warp);
      else if (!more) write_outputs(args.outputs, at, total, shared.scratch, warp);
      at.advance();
    }
  }
}
