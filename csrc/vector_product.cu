// vector_product: y[t, n] = sum over k of x[t, k] * W[n, k], for up to 32 tokens, at the speed that W can be read.
//
// Shapes:  x [tokens, columns], columns % 8 == 0; W in a decoder's layout, its first `lead` columns unused.
// Norm:    with `squares`, x still lacks the division of its RMSNorm, which is applied to y instead.
// LOW_RANK: adds each token's adapter, after `shrink`.
// Output:  by EPILOGUE.
//          STORE, STORE_FLOAT: out = y.
//          SILU, GELU: a tile is 8 gate rows, then their 8 up rows; out = activation(gate) * up.
//          ADD_NORM: residual += y; out = residual * gain / gain_peak; next_squares[t, tile] = the tile's sum of
//          residual^2. That is the next product's x and squares, so a norm costs no kernel.
//          With `places`, out's columns go where an act-order weight will want them.
// Launch:  one block on each SM, taking half of its shared memory, so that the next kernel fills its ring meanwhile.
//          A block owns whole tiles and works on TILES at once, for 8 * OCTETS tokens.
// Order:   warp w sums spans w, w + 8, ... in fp32, and the warps are added from 0 to 7. That depends on the number
//          of columns alone, so a token gets the same bits in any batch.
#include "decoders.cuh"
#include "low_rank.cuh"

struct Args {
  Weights weights;
  LowRank low_rank;
  const Element* x;
  const float* squares;
  const int* places;
  void* out;
  Element* residual;
  const float* gain;
  float* next_squares;
  int tokens;
  int columns;
  int x_stride;
  int out_stride;
  int norm_width;
  float norm_eps;
  float norm_peak;
  float gain_peak;
};

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int RUN_STRIDE = WARPS * Decoder::SPAN_BYTES + Decoder::RUN_PADDING, TILE_BYTES = Decoder::RUNS * RUN_STRIDE;
constexpr int SIDE_STRIDE = WARPS * Decoder::SIDE_BYTES, SLOT_BYTES = TILES * (TILE_BYTES + SIDE_STRIDE);
constexpr int UNITS = TILES * OCTETS;  // Of 16 rows by 8 tokens; two are reduced at a time, an output a thread.
constexpr int AHEAD = least(CHUNKS, 8 / OCTETS);  // Chunks of x in flight, as registers allow.

struct Scratch {
  SharedTable table;
  float4 partial[2][WARPS][32];
  float token_scale[8 * OCTETS];
};
using WeightRing = Ring<least(12, (SHARED_BYTES - sizeof(Scratch) - 256) / SLOT_BYTES), SLOT_BYTES, WARPS>;
struct Shared {
  WeightRing::Storage ring;
  Scratch scratch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Weights depend on no earlier kernel, so this warp never waits for one.
__device__ void stream_weights(const Weights& weights, WeightRing& ring, int first_tile, int end_tile) {
  for (int tile = first_tile; tile < end_tile; tile += TILES) {
    const int tiles = min(TILES, end_tile - tile);
    for (int span = 0; span < weights.spans; span += WARPS) {
      const int spans = min(WARPS, weights.spans - span);
      const Span from = stored_span(weights, tile, span);
      uint8_t* slot = ring.begin_fill(tiles * spans * (Decoder::RUNS * Decoder::SPAN_BYTES + Decoder::SIDE_BYTES));
      ring.copy_runs(slot, RUN_STRIDE, from.codes, from.run_stride, tiles * Decoder::RUNS, spans * Decoder::SPAN_BYTES);
      if constexpr (Decoder::SIDE_BYTES > 0)
        ring.copy_runs(slot + TILES * TILE_BYTES, SIDE_STRIDE, from.side, weights.spans * Decoder::SIDE_BYTES, tiles,
                       spans * Decoder::SIDE_BYTES);
      ring.end_fill();
    }
  }
  ring.finish_filling();
}

__device__ void load_chunk(const Args& args, int span, int chunk, Elements<8> (&x)[OCTETS]) {
  const int column = span * Decoder::SPAN + chunk * CHUNK + lane_id() % 4 * 8 - args.weights.lead;
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const int token = 8 * octet + lane_id() / 4;
    const bool inside = token < args.tokens && uint32_t(column) < uint32_t(args.columns);
    x[octet] = inside ? Elements<8>::load(args.x + token * args.x_stride + column) : Elements<8>{};
  }
}

__device__ void find_token_scales(const Args& args, int warp, float* token_scale) {
  if (warp >= args.tokens) return;
  const int count = ceil_div(args.norm_width, TILE_ROWS);
  float total[OCTETS] = {};
  for (int base = lane_id(); base < count; base += 256)
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++)
#pragma unroll
      for (int i = 0; i < 256; i += 32) {
        const int token = 8 * octet + warp;
        const bool inside = token < args.tokens && base + i < count;
        total[octet] += inside ? args.squares[token * count + base + i] : 0;
      }
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const float mean = __fdividef(warp_sum(total[octet]), args.norm_width);
    if (lane_id() == 0) token_scale[8 * octet + warp] = rsqrtf(__fadd_rn(mean, args.norm_eps)) * args.norm_peak;
  }
}

// The output that a thread finishes. It is made early, so that its loads are not the last thing a kernel waits for.
struct Output {
  int tile, token, row, place, adapter, rank = 0;
  bool live;
  float row_scale = 1, bias = 0, gain = 0, adapted = 0;
  Element residual = 0;

  // Reads nothing that the previous kernel writes.
  __device__ Output(const Args& args, int first_tile, int end_tile, int first_unit) {
    const int unit = first_unit + threadIdx.x / 128;
    tile = first_tile + unit / OCTETS;
    token = unit % OCTETS * 8 + threadIdx.x / 16 % 8;
    row = tile * TILE_ROWS + threadIdx.x % 16;
    place = EPILOGUE == SILU || EPILOGUE == GELU ? 8 * tile + row % 8 : row;
    live = unit < UNITS && tile < end_tile && token < args.tokens && row < args.weights.rows;
    if (!live) return;
    if (CODE != DENSE) row_scale = args.weights.row_scales[row];
    if (args.weights.bias) bias = args.weights.bias[row];
    if (EPILOGUE == ADD_NORM && args.places) place = args.places[row];
    if (EPILOGUE == ADD_NORM) gain = args.gain[row];
    if (LOW_RANK) adapter = args.low_rank.tokens[token].adapter, rank = rank_of(args.low_rank, adapter);
  }

  __device__ void read_inputs(const Args& args) {
    if (live && EPILOGUE == ADD_NORM) residual = args.residual[token * args.out_stride + row];
    if (live && LOW_RANK) adapted = expand(args.low_rank, token, row, adapter, rank);
  }

  __device__ void write(const Args& args, float y) const {
    Element* out = static_cast<Element*>(args.out) + token * args.out_stride;
    if constexpr (EPILOGUE == STORE) {
      if (live) out[row] = to_element(y);
    } else if constexpr (EPILOGUE == STORE_FLOAT) {
      if (live) static_cast<float*>(args.out)[token * args.out_stride + row] = y;
    } else if constexpr (EPILOGUE == ADD_NORM) {
      const Element sum = to_element(to_float(residual) + y);
      const float value = live ? to_float(sum) : 0, squares = warp_sum<1, 16>(__fmul_rn(value, value));
      if (!live) return;
      args.residual[token * args.out_stride + row] = sum;
      out[place] = to_element(value * __fdividef(gain, args.gain_peak));
      if (row % TILE_ROWS == 0) args.next_squares[token * ceil_div(args.weights.rows, TILE_ROWS) + tile] = squares;
    } else {
      const float up = __shfl_xor_sync(ALL_LANES, y, 8);
      if (live && row % TILE_ROWS < 8) out[place] = to_element(gated(y, up, EPILOGUE == GELU));
    }
  }
};

KERNEL(vector_product, THREADS + 32, 2) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  WeightRing ring(shared.ring);
  release_next_kernel();
  const int warp = warp_id(), tiles = ceil_div(args.weights.rows, TILE_ROWS);
  const int first_tile = tiles * blockIdx.x / gridDim.x, end_tile = tiles * (blockIdx.x + 1) / gridDim.x;
  if (warp == WARPS) return stream_weights(args.weights, ring, first_tile, end_tile);

  Output output(args, first_tile, end_tile, 0);
  shared.scratch.table.fill(args.weights, THREADS);
  if (CODE == TABLE4) sync_first<THREADS>();
  await_previous_kernel();
  Elements<8> x[AHEAD][OCTETS];
#pragma unroll
  for (int chunk = 0; chunk < AHEAD; chunk++) load_chunk(args, warp, chunk, x[chunk]);
  if (args.squares) find_token_scales(args, warp, shared.scratch.token_scale);

  for (int tile = first_tile; tile < end_tile; tile += TILES) {
    if (tile > first_tile) output = Output(args, tile, end_tile, 0);
    output.read_inputs(args);
    // A slot's tiles past end_tile hold stale bytes. Multiplying them too keeps the loop free of branches.
    float sum[UNITS][4] = {};
    for (int first_span = 0; first_span < args.weights.spans; first_span += WARPS) {
      const int span = first_span + warp, next_span = span + WARPS < args.weights.spans ? span + WARPS : warp;
      const uint8_t *slot = ring.begin_read(), *codes = slot + warp * Decoder::SPAN_BYTES;
      const uint8_t* side = slot + TILES * TILE_BYTES + warp * Decoder::SIDE_BYTES;
      if (span < args.weights.spans) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
          auto& operand = x[chunk % AHEAD];
#pragma unroll
          for (int t = 0; t < TILES; t++) {
            Operands a;
            Decoder::decode<false>(shared.scratch.table.span(codes + t * TILE_BYTES, side + t * SIDE_STRIDE, RUN_STRIDE), chunk, a);
#pragma unroll
            for (int step = 0; step < 2; step++)
#pragma unroll
              for (int octet = 0; octet < OCTETS; octet++)
                mma(sum[t * OCTETS + octet], a[step], operand[octet].pairs[2 * step], operand[octet].pairs[2 * step + 1]);
          }
          load_chunk(args, chunk + AHEAD < CHUNKS ? span : next_span, (chunk + AHEAD) % CHUNKS, operand);
        }
      }
      ring.end_read();
    }

#pragma unroll
    for (int unit = 0; unit < UNITS; unit += 2) {
      auto& partial = shared.scratch.partial;
      if (unit > 0 || tile > first_tile) sync_first<THREADS>();
#pragma unroll
      for (int i = unit; i < least(unit + 2, UNITS); i++)
        partial[i - unit][warp][lane_id()] = {sum[i][0], sum[i][1], sum[i][2], sum[i][3]};
      const Output current = output;
      if (unit + 2 < UNITS) output = Output(args, tile, end_tile, unit + 2), output.read_inputs(args);
      sync_first<THREADS>();
      float y = 0;
      if (current.live) {
        const int row = current.row % TILE_ROWS, token = current.token % 8;
#pragma unroll
        for (int w = 0; w < WARPS; w++)
          y += (&partial[threadIdx.x / 128][w][row % 8 * 4 + token / 2].x)[row / 8 * 2 + token % 2];
        y = fmaf(fmaf(y, current.row_scale, current.adapted), args.squares ? shared.scratch.token_scale[current.token] : 1, current.bias);
      }
      current.write(args, y);
    }
  }
}
