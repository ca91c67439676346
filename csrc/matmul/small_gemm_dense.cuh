// small_gemm's items for one matrix: gemv's sums, bit for bit, for 9 to 32 tokens. split_k_reduce makes the outputs.
//
// Shapes:  x [tokens, columns]; out, of floats, [SPLIT ? k_splits : 1, tokens, 16 * tiles].
// Items:   one of `runs` runs of tiles, and with SPLIT only one k-split of it, which spreads a short matrix over the SMs.
// Order:   as in gemv.
#pragma once

constexpr int LOADERS = 1, MOST_WEIGHT_STAGES = 12, X_STAGES = CODE == TABLE4 || CODE == CORRECTED ? 3 : 4;
using ActivationRing = Ring<X_STAGES, X_BYTES, WARPS>;
constexpr int WEIGHT_STAGES = weight_stages(MOST_WEIGHT_STAGES, X_STAGES * X_BYTES);
using WeightRing = Ring<WEIGHT_STAGES, Stage::BYTES, WARPS>;
struct Shared {
  ActivationRing::Storage activations;
  alignas(1024) WeightRing::Storage weights;
  SharedTable table;
};

// Walks over a block's k-blocks: by item, then by k-split. A block with no item repeats another's loads, for if it left
// at once, two blocks of the next kernel could share its SM.
struct Cursor {
  const Args& args;
  int item = blockIdx.x, k_splits = min(K_SPLITS, args.weights.k_blocks), items = args.runs * (SPLIT ? k_splits : 1);
  int first_tile, tiles, k_block;

  __device__ explicit Cursor(const Args& args) : args(args) { begin_item(); }
  __device__ bool done() const { return item >= max(items, int(gridDim.x)); }
  __device__ int k_split() const { return k_block % K_SPLITS; }
  __device__ bool ends_k_split() const { return k_block + K_SPLITS >= args.weights.k_blocks; }
  __device__ bool ends_item() const { return ends_k_split() && (SPLIT || k_split() + 1 == k_splits); }

  __device__ void advance() {
    if (ends_item()) item += gridDim.x, begin_item();
    else k_block = ends_k_split() ? k_split() + 1 : k_block + K_SPLITS;
  }

  __device__ void begin_item() {
    const int all_tiles = ceil_div(args.weights.rows, TILE_ROWS), run = (SPLIT ? item / k_splits : item) % args.runs;
    const int each = all_tiles / args.runs, extra = all_tiles % args.runs;
    first_tile = run * each + min(run, extra), tiles = item < items ? each + (run < extra) : 0, k_block = SPLIT ? item % k_splits : 0;
  }
};

__device__ void load_weights(const Args& args, WeightRing& ring, Cursor& at) {
  if (at.done()) return;
  ring.limit_in_flight<IN_FLIGHT_BYTES>();
  Stage::fill(ring, args.weights, args.maps, at.first_tile, at.k_block, true);
  at.advance();
}

// The weights run ahead of x by as much as their ring is longer, and do not wait for the previous kernel.
__device__ void stream(const Args& args, WeightRing& weights, ActivationRing& activations) {
  Cursor ahead(args);
  for (int i = 0; i < WEIGHT_STAGES; i++) load_weights(args, weights, ahead);
  await_previous_kernel();
  int step = 0;
  for (Cursor at(args); !at.done() || !ahead.done(); step++) {
    if (step >= least(X_STAGES, WEIGHT_STAGES)) load_weights(args, weights, ahead);
    if (at.done()) continue;
    activations.copy_tma_tiles<TOKENS, TMA_TILES>(activations.begin_fill(X_BYTES), args.x, 0, at.k_block * Decoder::BLOCK_K - args.weights.column_offset);
    activations.end_fill();
    at.advance();
  }
  weights.finish_filling();
}

__device__ void store(const Args& args, const Cursor& at, const Sums& sums, int warp) {
  const int width = ceil_div(args.weights.rows, TILE_ROWS) * TILE_ROWS, first_token = token_of(lane_id() % 4 * 2);
  float* first = static_cast<float*>(args.outputs.out) + int64_t((SPLIT ? at.k_split() * args.x.rows : 0) + first_token) * width +
                 (at.first_tile + warp * TILES) * TILE_ROWS + lane_id() / 4;
#pragma unroll
  for (int i = 0; i < 4 * OCTETS * TILES; i++) {
    const int t = i / 4 / OCTETS, octet = i / 4 % OCTETS, token = 8 * octet + token_of(i % 2);
    if (warp * TILES + t < at.tiles && first_token + token < args.x.rows)
      first[token * width + t * TILE_ROWS + i % 4 / 2 * 8] = sums[t][octet][i % 4];
  }
}

__device__ void run_items(const Args& args, Shared& shared, WeightRing& weights, ActivationRing& activations) {
  release_next_kernel();
  const int warp = warp_id();
  if (warp == WARPS) return stream(args, weights, activations);

  shared.table.fill(args.weights, 32 * WARPS);
  if (CODE == TABLE4) sync_first<32 * WARPS>();
  // These warps write only after x has come, and so after the previous kernel.
  for (Cursor at(args); !at.done();) {
    Sums total = {};
    for (bool more = true; more;) {
      Sums sums = {};
      for (;; at.advance()) {
        const uint8_t *stage = weights.begin_read(), *tma_tiles = activations.begin_read();
        if (warp * TILES < at.tiles) multiply<OCTETS>(sums, sums, stage, tma_tiles, shared.table, warp);
        weights.end_read(), activations.end_read();
        if (at.ends_k_split()) break;
      }
#pragma unroll
      for (int i = 0; i < 4 * OCTETS * TILES; i++) total[i / 4 / OCTETS][i / 4 % OCTETS][i % 4] += sums[i / 4 / OCTETS][i / 4 % OCTETS][i % 4];
      more = !SPLIT && !at.ends_item();
      if (!more) store(args, at, total, warp);
      at.advance();
    }
  }
}
