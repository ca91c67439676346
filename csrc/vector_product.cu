// vector_product: y[t, n] = sum over k of x[t, k] * W[n, k], for up to 32 tokens, at the speed that W can be read.
//
// Shapes:  x [tokens, columns], columns % 8 == 0; W in a decoder's layout, its first `lead` columns unused.
// Norm:    with `squares`, x still lacks the division of its RMSNorm, which is applied to y instead.
// Output:  by EPILOGUE.
//          STORE, STORE_FLOAT: out = y.
//          SILU, GELU: a tile is 8 gate rows, then their 8 up rows; out = activation(gate) * up.
//          ADD_NORM: residual += y; out = residual * gain / gain_peak; next_squares[t, tile] = the tile's sum of
//          residual^2. That is the next product's x and squares, so a norm costs no kernel.
// Launch:  one block on each SM, taking half of its shared memory, so that the next kernel fills its ring meanwhile.
//          A block owns whole tiles and works on TILES at once, for 8 * OCTETS tokens.
// Order:   warp w sums spans w, w + 8, ... in fp32, and the warps are added from 0 to 7. That depends on the number
//          of columns alone, so a token gets the same bits in any batch.
#include "decoders.cuh"
#include "ring.cuh"

struct Args {
  const uint8_t* weights;
  const float* bias;
  const Element* x;
  const float* squares;
  void* out;
  Element* residual;
  const float* gain;
  float* next_squares;
  int tokens;
  int rows;
  int columns;
  int lead;
  int spans;
  int x_stride;
  int out_stride;
  int square_count;
  float norm_eps;
  float norm_peak;
  float gain_peak;
};

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int RUN_STRIDE = WARPS * Decoder::SPAN_BYTES + Decoder::RUN_PADDING, TILE_BYTES = Decoder::RUNS * RUN_STRIDE;
constexpr int UNITS = TILES * OCTETS;  // Of 16 rows by 8 tokens; two are reduced at a time, an output a thread.
constexpr int AHEAD = least(CHUNKS, 8 / OCTETS);  // Chunks of x in flight, as registers allow.

struct Scratch {
  float4 partial[2][WARPS][32];
  float token_scale[8 * OCTETS];
};
using WeightRing = Ring<least(12, (SHARED_BYTES - sizeof(Scratch) - 256) / (TILES * TILE_BYTES)), TILES * TILE_BYTES, WARPS>;
struct Shared {
  WeightRing::Storage ring;
  Scratch scratch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Weights depend on no earlier kernel, so this warp never waits for one.
__device__ void stream_weights(const Args& args, WeightRing& ring, int first_tile, int end_tile) {
  const int64_t run_bytes = int64_t(args.spans) * Decoder::SPAN_BYTES;
  for (int tile = first_tile; tile < end_tile; tile += TILES) {
    const int runs = min(TILES, end_tile - tile) * Decoder::RUNS;
    for (int span = 0; span < args.spans; span += WARPS) {
      const int bytes = min(WARPS, args.spans - span) * Decoder::SPAN_BYTES;
      const uint8_t* from = args.weights + tile * Decoder::RUNS * run_bytes + span * Decoder::SPAN_BYTES;
      ring.copy_runs(ring.begin_fill(runs * bytes), RUN_STRIDE, from, run_bytes, runs, bytes);
      ring.end_fill();
    }
  }
  ring.finish_filling();
}

__device__ void load_chunk(const Args& args, int span, int chunk, Elements<8> (&x)[OCTETS]) {
  const int column = span * Decoder::SPAN + chunk * CHUNK + lane_id() % 4 * 8 - args.lead;
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const int token = 8 * octet + lane_id() / 4;
    const bool inside = token < args.tokens && uint32_t(column) < uint32_t(args.columns);
    x[octet] = inside ? Elements<8>::load(args.x + token * args.x_stride + column) : Elements<8>{};
  }
}

__device__ void find_token_scales(const Args& args, int warp, float* token_scale) {
  if (warp >= args.tokens) return;
  float total[OCTETS] = {};
  for (int base = lane_id(); base < args.square_count; base += 256)
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++)
#pragma unroll
      for (int i = 0; i < 256; i += 32) {
        const int token = 8 * octet + warp;
        const bool inside = token < args.tokens && base + i < args.square_count;
        total[octet] += inside ? args.squares[token * args.square_count + base + i] : 0;
      }
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const float mean = __fdividef(warp_sum(total[octet]), args.columns);
    if (lane_id() == 0) token_scale[8 * octet + warp] = rsqrtf(__fadd_rn(mean, args.norm_eps)) * args.norm_peak;
  }
}

// The output that a thread finishes. It is made early, so that its loads are not the last thing a kernel waits for.
struct Output {
  int tile, token, row;
  bool live;
  float bias = 0, gain = 0;
  Element residual = 0;

  __device__ Output(const Args& args, int first_tile, int end_tile, int first_unit) {
    const int unit = first_unit + threadIdx.x / 128;
    tile = first_tile + unit / OCTETS;
    token = unit % OCTETS * 8 + threadIdx.x / 16 % 8;
    row = tile * TILE_ROWS + threadIdx.x % 16;
    live = unit < UNITS && tile < end_tile && token < args.tokens && row < args.rows;
    if (live && args.bias) bias = args.bias[row];
    if (live && EPILOGUE == ADD_NORM) gain = args.gain[row], residual = args.residual[token * args.out_stride + row];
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
      out[row] = to_element(value * __fdividef(gain, args.gain_peak));
      if (row % TILE_ROWS == 0) args.next_squares[token * ceil_div(args.rows, TILE_ROWS) + tile] = squares;
    } else {
      const float up = __shfl_xor_sync(ALL_LANES, y, 8);
      if (live && row % TILE_ROWS < 8) out[8 * tile + row % 8] = to_element(gated(y, up, EPILOGUE == GELU));
    }
  }
};

KERNEL(vector_product, THREADS + 32, 2) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  WeightRing ring(shared.ring);
  release_next_kernel();
  const int warp = warp_id(), tiles = ceil_div(args.rows, TILE_ROWS);
  const int first_tile = tiles * blockIdx.x / gridDim.x, end_tile = tiles * (blockIdx.x + 1) / gridDim.x;
  if (warp == WARPS) return stream_weights(args, ring, first_tile, end_tile);

  await_previous_kernel();
  Elements<8> x[AHEAD][OCTETS];
#pragma unroll
  for (int chunk = 0; chunk < AHEAD; chunk++) load_chunk(args, warp, chunk, x[chunk]);
  if (args.squares) find_token_scales(args, warp, shared.scratch.token_scale);

  for (int tile = first_tile; tile < end_tile; tile += TILES) {
    Output output(args, tile, end_tile, 0);
    // A slot's tiles past end_tile hold stale bytes. Multiplying them too keeps the loop free of branches.
    float sum[UNITS][4] = {};
    for (int first_span = 0; first_span < args.spans; first_span += WARPS) {
      const int span = first_span + warp, next_span = span + WARPS < args.spans ? span + WARPS : warp;
      const uint8_t* weights = ring.begin_read() + warp * Decoder::SPAN_BYTES;
      if (span < args.spans) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
          auto& operand = x[chunk % AHEAD];
#pragma unroll
          for (int t = 0; t < TILES; t++) {
            Operands a;
            Decoder::decode(weights + t * TILE_BYTES, RUN_STRIDE, chunk, a);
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
      if (unit + 2 < UNITS) output = Output(args, tile, end_tile, unit + 2);
      sync_first<THREADS>();
      float y = 0;
      if (current.live) {
        const int row = current.row % TILE_ROWS, token = current.token % 8;
#pragma unroll
        for (int w = 0; w < WARPS; w++)
          y += (&partial[threadIdx.x / 128][w][row % 8 * 4 + token / 2].x)[row / 8 * 2 + token % 2];
        y = fmaf(y * Decoder::RESTORE, args.squares ? shared.scratch.token_scale[current.token] : 1, current.bias);
      }
      current.write(args, y);
    }
  }
}
