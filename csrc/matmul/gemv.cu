// gemv: y[t, n] = sum over k of x[t, k] * W[n, k], for up to TOKENS <= 8, and at the speed that W can be read.
//
// Shapes:  x [tokens, columns], columns % 8 == 0; W in a decoder's layout, its first `column_offset` columns unused.
// Output:  see epilogue.cuh.
// Launch:  one block on each SM, taking half of its shared memory, so that the next kernel fills its ring meanwhile.
//          A block owns whole tiles and works on TILES at once, a k-split to a warp. A stage has a k-block of each.
//          A matrix of few rows can take more tokens: each of OCTETS neighbouring blocks then has 8 of them.
// Order:   each k-split is summed in fp32 with its k-blocks ascending, and the k-splits are added from 0 to 7. That
//          depends on the number of columns alone, so a token gets the same bits in any batch.
#include "matmul/decoders.cuh"
#include "matmul/epilogue.cuh"

struct Args {
  Weights weights;
  Outputs outputs;
  const Element* x;
  int columns;
};

constexpr int WARPS = K_SPLITS, THREADS = 32 * WARPS;
constexpr int RUN_STRIDE = WARPS * Decoder::K_BLOCK_BYTES + Decoder::RUN_PADDING, TILE_BYTES = Decoder::RUNS * RUN_STRIDE;
constexpr int SIDE_STRIDE = WARPS * Decoder::SIDE_BYTES, STAGE_BYTES = TILES * (TILE_BYTES + SIDE_STRIDE);
constexpr int AHEAD = X_CHUNKS / CHUNKS;  // Stages' worth of x on their way.
constexpr int ADAPTED_TILES = 18;  // Adapters are applied to so many at once, a whole number of passes.
struct Scratch {
  SharedTable table;
  Elements<8> x[WARPS][AHEAD][CHUNKS][4 * TOKENS];
  float4 partial[2][WARPS][8][TOKENS / 2];  // Two tiles are finished at a time, an output a thread.
  float token_scale[8], adapted[TOKENS][LORA ? ADAPTED_TILES * TILE_ROWS : 1];
};
using WeightRing = Ring<least(12, (SHARED_BYTES - sizeof(Scratch) - 256) / STAGE_BYTES), STAGE_BYTES, WARPS>;
struct Shared {
  WeightRing::Storage ring;
  Scratch scratch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ int first_token() { return blockIdx.x % OCTETS * 8; }
__device__ int own_tokens(const Args& args) { return args.outputs.tokens - first_token(); }  // Or 8, if that is fewer.

// Weights depend on no earlier kernel, so this warp never waits for one.
__device__ void stream_weights(const Weights& weights, WeightRing& ring, int first_tile, int end_tile) {
  for (int tile = first_tile; tile < end_tile; tile += TILES) {
    const int tiles = min(TILES, end_tile - tile);
    for (int k_block = 0; k_block < weights.k_blocks; k_block += WARPS) {
      const int k_blocks = min(WARPS, weights.k_blocks - k_block);
      const KBlock from = stored_k_block(weights, tile, k_block);
      if (tile == first_tile && k_block < 4 * WARPS) ring.limit_in_flight<Decoder::EARLY_BYTES>();
      else ring.limit_in_flight<Decoder::IN_FLIGHT_BYTES>();
      uint8_t* stage = ring.begin_fill(tiles * k_blocks * (Decoder::RUNS * Decoder::K_BLOCK_BYTES + Decoder::SIDE_BYTES));
      ring.copy_runs(stage, RUN_STRIDE, from.codes, from.run_stride, tiles * Decoder::RUNS, k_blocks * Decoder::K_BLOCK_BYTES);
      if constexpr (Decoder::SIDE_BYTES > 0)
        ring.copy_runs(stage + TILES * TILE_BYTES, SIDE_STRIDE, from.side, weights.k_blocks * Decoder::SIDE_BYTES, tiles,
                       k_blocks * Decoder::SIDE_BYTES);
      ring.end_fill();
    }
  }
  ring.finish_filling();
}

// A warp's k-blocks of x, over and over. Each lane copies what it will read. Loads into registers would not do: the
// compiler waits for all of them together, and so for the newest.
class Inputs {
 public:
  __device__ Inputs(const Args& args, Scratch& scratch, int warp)
      : x(args.x + kept((first_token() + lane_id() / 4) * args.columns)),
        staged(scratch.x[0][0][0] + kept(warp * AHEAD * CHUNKS * LANES + lane_id())),
        // A lane without a token has no column.
        columns(kept(lane_id() < 4 * own_tokens(args) ? args.columns : 0)),
        first_column(kept(warp * Decoder::BLOCK_K + lane_id() % 4 * 8 - args.weights.column_offset)),
        end(args.weights.k_blocks * Decoder::BLOCK_K) {}

  __device__ void begin() {
#pragma unroll
    for (int i = 0; i < AHEAD; i++) request(i), end_copy_group();
    resident = __all_sync(ALL_LANES, next == 0);
  }

  __device__ void take(Elements<8> (&values)[CHUNKS]) {
    await_copy_groups<AHEAD - 1>();
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++)
      if (LANES == 32 || columns) values[chunk] = staged[(oldest * CHUNKS + chunk) * LANES];
  }

  __device__ void refill() {
    if (!resident) request(oldest);
    end_copy_group();
    oldest = oldest + 1 < AHEAD ? oldest + 1 : 0;
  }

 private:
  __device__ void request(int buffer) {
    const int column = first_column + next;
    if (columns)
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk++)
        copy_16<true>(staged + (buffer * CHUNKS + chunk) * LANES, x + column + chunk * CHUNK, uint32_t(column + chunk * CHUNK) < columns);
    next = next + WARPS * Decoder::BLOCK_K < end ? next + WARPS * Decoder::BLOCK_K : 0;
  }

  static constexpr int LANES = 4 * TOKENS;
  const Element* x;
  Elements<8>* staged;
  const uint32_t columns;
  const int first_column, end;
  int next = 0, oldest = 0;
  bool resident;  // The buffers hold whole passes, and need no refilling.
};

// A stage's tiles past the block's last hold stale bytes. Multiplying them too keeps this free of branches.
__device__ void multiply(float (&sums)[TILES][4], const uint8_t* stage, const Elements<8> (&x)[CHUNKS], const SharedTable& table, int warp) {
  const uint8_t *codes = stage + warp * Decoder::K_BLOCK_BYTES, *side = stage + TILES * TILE_BYTES + warp * Decoder::SIDE_BYTES;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++)
#pragma unroll
    for (int t = 0; t < TILES; t++) {
      Operands a;
      Decoder::decode<false>(table.k_block(codes + t * TILE_BYTES, side + t * SIDE_STRIDE, RUN_STRIDE), chunk, a);
      mma(sums[t], a[0], x[chunk].pairs[0], x[chunk].pairs[1]);
      mma(sums[t], a[1], x[chunk].pairs[2], x[chunk].pairs[3]);
    }
}

// Lane t has token t's adapter.
__device__ void apply_adapters(const Outputs& outputs, Adapter own, int first_tile, int end_tile, Scratch& scratch) {
  const int first_row = first_tile * TILE_ROWS, rows = min(min(end_tile, first_tile + ADAPTED_TILES) * TILE_ROWS, outputs.rows) - first_row;
  for (int first = 0; first < rows * outputs.tokens; first += THREADS) {
    const int token = (first + threadIdx.x) / rows, row = (first + threadIdx.x) % rows;
    const Adapter adapter = own.of_lane(token % 32);
    if (token < outputs.tokens) scratch.adapted[token][row] = apply_lora_b<1>(outputs.lora, token, first_row + row, adapter)[0];
  }
}

// It is made early, so that its loads are not the last thing a kernel waits for.
__device__ Output<1> output_of_thread(const Args& args, int first_tile, int end_tile) {
  const uint32_t tile = first_tile + threadIdx.x / 128;
  return {args.outputs, first_token() + threadIdx.x / 16 % 8, tile * TILE_ROWS + threadIdx.x % 16, tile < end_tile};
}

KERNEL(gemv, THREADS + 32, 2) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  Scratch& scratch = shared.scratch;
  WeightRing ring(shared.ring);
  release_next_kernel();
  const int warp = warp_id(), tiles = ceil_div(args.weights.rows, TILE_ROWS), k_blocks = args.weights.k_blocks;
  const uint32_t owner = blockIdx.x / OCTETS, owners = gridDim.x / OCTETS;
  const int first_tile = tiles * owner / owners, end_tile = OCTETS > 1 && owner == owners ? 0 : tiles * (owner + 1) / owners;
  if (warp == WARPS) return stream_weights(args.weights, ring, first_tile, end_tile);

  Output<1> output = output_of_thread(args, first_tile, min(end_tile, first_tile + TILES));
  const Adapter adapter = Adapter::of(args.outputs.lora, lane_id(), LORA && lane_id() < args.outputs.tokens);
  scratch.table.fill(args.weights, THREADS);
  if (CODE == TABLE4) sync_first<THREADS>();
  Inputs inputs(args, scratch, warp);
  await_previous_kernel();
  inputs.begin();
  Elements<8> x[CHUNKS] = {};
  output.read_inputs(args.outputs);
  if (warp < own_tokens(args)) scratch.token_scale[warp] = token_scale(args.outputs.norm, first_token() + warp);

  for (int tile = first_tile; tile < end_tile; tile += TILES) {
    const int pass_end = min(end_tile, tile + TILES);
    if (tile > first_tile) output = output_of_thread(args, tile, pass_end), output.read_inputs(args.outputs);
    if (LORA && (tile - first_tile) % ADAPTED_TILES == 0) {
      if (tile > first_tile) sync_first<THREADS>();
      apply_adapters(args.outputs, adapter, tile, end_tile, scratch);
    }
    float sums[TILES][4] = {};
    for (int first_k_block = 0; first_k_block < k_blocks; first_k_block += WARPS) {
      inputs.take(x);
      const uint8_t* stage = ring.begin_read();
      inputs.refill();
      if (first_k_block + warp < k_blocks) multiply(sums, stage, x, scratch.table, warp);
      ring.end_read();
    }

#pragma unroll
    for (int first = 0; first < TILES; first += 2) {
      if (first > 0 || tile > first_tile) sync_first<THREADS>();
#pragma unroll
      for (int t = first; t < least(first + 2, TILES); t++)
        if (lane_id() % 4 < TOKENS / 2) scratch.partial[t - first][warp][lane_id() / 4][lane_id() % 4] = {sums[t][0], sums[t][1], sums[t][2], sums[t][3]};
      const Output<1> current = output;
      if (first + 2 < TILES) output = output_of_thread(args, tile + first + 2, pass_end), output.read_inputs(args.outputs);
      sync_first<THREADS>();
      float y = 0, adapted = 0;
      if (current.live) {
        const uint32_t row = current.row % TILE_ROWS, token = current.token - first_token();
#pragma unroll
        for (int w = 0; w < WARPS; w++) y += (&scratch.partial[threadIdx.x / 128][w][row % 8][token / 2].x)[row / 8 * 2 + token % 2];
        if (LORA) adapted = scratch.adapted[token][(current.row - first_tile * TILE_ROWS) % (ADAPTED_TILES * TILE_ROWS)];
      }
      current.write(args.outputs, {y}, {adapted}, scratch.token_scale[current.token - first_token()]);
    }
  }
  await_copies();
}
