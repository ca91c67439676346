// delta_scan: carries each head's matrix through its segment's chunks on tensor cores, and applies the gated norm.
//
// delta_chunks.cu has the formulas. It stops at the segment's last checkpoint, where delta_decode takes over.
// Launch:  a block takes *items* in turn: one head of one segment. A warp has 16 rows of the matrix as float32 sums,
//          and works on the transposes of U and O, so that each product's result is the next one's first operand.
// Order:   the matrix is rounded to elements where it is an operand, and never where it is kept.
#include "common/ring.cuh"
#include "recurrent/delta_rule.cuh"

struct Args {
  DeltaRule rule;
  Chunks chunks;
  const Segment* segments;
  const int* segment_count;
};

constexpr int WARPS = VALUE_DIM / 16, THREADS = 32 * WARPS, TOKENS = DELTA_CHUNK_TOKENS, WARP_TOKENS = TOKENS / WARPS;
constexpr int OCTETS = TOKENS / 8, KEY_STEPS = KEY_DIM / 16;

// One chunk, in TMA tiles with a row for each token. Rows past its end are zeros.
struct alignas(1024) Stage {
  uint8_t keys_then_queries[2 * TOKENS * KEY_DIM * 2], values[TOKENS * VALUE_DIM * 2], mixing[TOKENS * TMA_ROW_BYTES];
  Run<float, 4> decays[TOKENS];
};
using Outputs = float[TOKENS][VALUE_DIM + 4];
constexpr int STAGES = least(4, (SHARED_BYTES - 2 * sizeof(Outputs) - 1024) / sizeof(Stage));

struct Shared {
  Stage stages[STAGES];
  union {
    alignas(16) Outputs outputs[2];  // A chunk's are normed while the next one's are made.
    Update updates[RING_TOKENS];
  };
  alignas(16) float gain[VALUE_DIM];
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);

struct Item : Sequence {
  int stop;

  __device__ int chunk_start(int chunk) const { return min(stop, max(start, (start / TOKENS + chunk) * TOKENS)); }
};

// VEC8S of each token's, from rows `stride` apart, to the rows from `first_row` of TMA tiles with ROWS.
template <int VEC8S, int ROWS> __device__ void request_rows(uint8_t* to, int first_row, const Element* from, int stride, int count) {
#pragma unroll
  for (int i = 0; i < TOKENS * VEC8S / THREADS; i++) {
    const int row = threadIdx.x / VEC8S + i * (THREADS / VEC8S), vec8 = threadIdx.x % VEC8S;
    copy_16(to + tma_tiles_offset<ROWS>(first_row + row, vec8), from + (row < count ? row * stride : 0) + 8 * vec8, row < count);
  }
}

__device__ void request_chunk(const Args& args, const Item& item, int chunk, Shared& shared) {
  const int first = item.chunk_start(chunk), count = item.chunk_start(chunk + 1) - first, heads = args.rule.heads;
  if (count > 0) {
    Stage& stage = shared.stages[chunk % STAGES];
    const int64_t token = item.token_at(first), row = token * heads + item.head;
    const Element* queries = args.chunks.queries_and_keys + (token * args.chunks.key_heads + item.key_head) * 2 * KEY_DIM;
    request_rows<KEY_DIM / 8, 2 * TOKENS>(stage.keys_then_queries, 0, queries + KEY_DIM, args.chunks.key_heads * 2 * KEY_DIM, count);
    request_rows<KEY_DIM / 8, 2 * TOKENS>(stage.keys_then_queries, TOKENS, queries, args.chunks.key_heads * 2 * KEY_DIM, count);
    request_rows<VALUE_DIM / 8, TOKENS>(stage.values, 0, args.rule.out + row * VALUE_DIM, heads * VALUE_DIM, count);
    request_rows<8, TOKENS>(stage.mixing, 0, args.chunks.mixing + row * 2 * TOKENS, heads * 2 * TOKENS, count);
    const bool live = threadIdx.x < count;
    if (threadIdx.x < TOKENS) copy_16(stage.decays + threadIdx.x, args.chunks.decays + (row + (live ? threadIdx.x * heads : 0)) * 4, live);
  }
  end_copy_group();
}

// Sums of 16 rows, as the first operands of the steps of another product.
template <int STEPS> struct Operands {
  uint32_t steps[STEPS][4];

  __device__ explicit Operands(const float (*sums)[4]) {
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i++) steps[i / 4][i % 4] = pack(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
  }
};

// sums += a B, where B is COLUMNS columns from `first_vec8` on of a TMA tile's tokens. It may be upper TRIANGULAR.
template <int COLUMNS, int ROWS, bool TRIANGULAR>
__device__ void sum_over_tokens(float (*sums)[4], const Operands<TOKENS / 16>& a, const uint8_t* tiles, int first_vec8) {
#pragma unroll
  for (int step = 0; step < TOKENS / 16; step++)
#pragma unroll
    for (int n = TRIANGULAR ? 2 * step : 0; n < COLUMNS / 8; n += 2) {
      uint32_t b[4];
      load_matrices_transposed(b, tiles + tma_tiles_offset<ROWS>(16 * step + lane_id() % 16, first_vec8 + n + lane_id() / 16));
      mma(sums[n], a.steps[step], b[0], b[1]), mma(sums[n + 1], a.steps[step], b[2], b[3]);
    }
}

struct Matrix {
  float sums[KEY_DIM / 8][4];

  __device__ static int row(int half) { return threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * half; }
  __device__ static int offset(int i) { return row(i % 2) * KEY_DIM + i / 2 * 8 + lane_id() % 4 * 2; }

  __device__ void load(const float* from, bool valid) {
#pragma unroll
    for (int i = 0; i < KEY_DIM / 4; i++) {
      const Run<float, 2> pair = valid ? Run<float, 2>::load(from + offset(i)) : Run<float, 2>{};
      sums[i / 2][i % 2 * 2] = pair[0], sums[i / 2][i % 2 * 2 + 1] = pair[1];
    }
  }

  __device__ void store(void* to) const {
#pragma unroll
    for (int i = 0; i < KEY_DIM / 4; i++) Run<float, 2>{sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]}.store(static_cast<float*>(to) + offset(i));
  }

  __device__ void replay(const Update& update) {
    const float values[2] = {update.value[row(0)], update.value[row(1)]};
#pragma unroll
    for (int n = 0; n < KEY_DIM / 8; n++) {
      const Elements<2> keys = Elements<2>::load(update.key + 8 * n + lane_id() % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; i++) sums[n][i] = fmaf(keys[i % 2], values[i / 2], sums[n][i] * update.decay);
    }
  }

  // products = matrix [keys, queries]^T
  __device__ void multiply(float (&products)[2 * OCTETS][4], const Stage& stage) const {
    const Operands<KEY_STEPS> a(sums);
#pragma unroll
    for (int step = 0; step < KEY_STEPS; step++)
#pragma unroll
      for (int n = 0; n < 2 * OCTETS; n += 2) {
        uint32_t b[4];
        load_matrices(b, stage.keys_then_queries + tma_tiles_offset<2 * TOKENS>(8 * n + lane_id() % 8 + lane_id() / 16 * 8, 2 * step + lane_id() / 8 % 2));
        mma(products[n], a.steps[step], b[0], b[1]), mma(products[n + 1], a.steps[step], b[2], b[3]);
      }
  }
};

// Element i of a thread's sums for an octet of tokens is of this token.
__device__ int token_of(int octet, int i) { return 8 * octet + lane_id() % 4 * 2 + i % 2; }

__device__ void take_chunk(Matrix& matrix, const Stage& stage, Outputs& outputs, int warp) {
  float products[2 * OCTETS][4] = {}, updates[OCTETS][4] = {}, to_end[OCTETS][2];
  float(*errors)[4] = products, (*results)[4] = products + OCTETS;
  matrix.multiply(products, stage);
#pragma unroll
  for (int n = 0; n < OCTETS; n += 2) {
    uint32_t values[4];
    load_matrices_transposed(values, stage.values + tma_tiles_offset<TOKENS>(8 * n + lane_id() % 8 + lane_id() / 16 * 8, 2 * warp + lane_id() / 8 % 2));
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int octet = n + i / 4;
      const Run<float, 2> decays = Run<float, 2>::load(stage.decays[token_of(octet, i)].values);
      errors[octet][i % 4] = fmaf(-decays[0], errors[octet][i % 4], Elements<2>{values[i / 2]}[i % 2]);
      results[octet][i % 4] *= decays[0];
      to_end[octet][i % 2] = decays[1];
    }
  }
  sum_over_tokens<TOKENS, TOKENS, true>(updates, Operands<TOKENS / 16>(errors), stage.mixing, 0);
  sum_over_tokens<TOKENS, TOKENS, true>(results, Operands<TOKENS / 16>(updates), stage.mixing, OCTETS);
  const float whole = stage.decays[0][2];
#pragma unroll
  for (int i = 0; i < KEY_DIM / 2; i++) matrix.sums[i / 4][i % 4] *= whole;
#pragma unroll
  for (int i = 0; i < 4 * OCTETS; i++) updates[i / 4][i % 4] *= to_end[i / 4][i % 2];
  sum_over_tokens<KEY_DIM, 2 * TOKENS, false>(matrix.sums, Operands<TOKENS / 16>(updates), stage.keys_then_queries, 0);
#pragma unroll
  for (int i = 0; i < 4 * OCTETS; i++) outputs[token_of(i / 4, i)][Matrix::row(i / 2 % 2)] = results[i / 4][i % 4];
}

// A warp's tokens of one chunk, whose gates load long before they are needed.
struct Finisher {
  Elements<4> gates[WARP_TOKENS];
  int64_t token;
  int count;

  __device__ Finisher(const DeltaRule& rule, const Item& item, int chunk, int warp) {
    const int first = item.chunk_start(chunk) + warp * WARP_TOKENS;
    token = item.token_at(first), count = item.chunk_start(chunk + 1) - first;
#pragma unroll
    for (int i = 0; i < WARP_TOKENS; i++) gates[i] = i < count ? load_gates(rule, token + i, item.head) : Elements<4>{};
  }

  __device__ void finish(const DeltaRule& rule, int head, const Outputs& outputs, const float* gain, int warp) const {
    Element* out = rule.out + (token * rule.heads + head) * VALUE_DIM + 4 * lane_id();
#pragma unroll
    for (int i = 0; i < WARP_TOKENS; i++) {
      const Elements<4> output = gated_norm(outputs[warp * WARP_TOKENS + i], gain, gates[i], rule.eps);
      if (i < count && lane_has_values()) output.store(out + i * rule.heads * VALUE_DIM);
    }
  }
};

__device__ void run_item(const Args& args, const Item& item, int warp, Shared& shared) {
  const DeltaRule& rule = args.rule;
  float* stored = reinterpret_cast<float*>(piece_at(rule.matrices, item.slot, item.head));
  const int replayed = item.start - item.first_replayed(), snapshot = rule.snapshot_at[item.slot];
  __syncthreads();
  item.request_updates(shared.updates, item.first_replayed(), replayed);
  for (int chunk = 0; chunk < STAGES - 1; chunk++) request_chunk(args, item, chunk, shared);
  Matrix matrix;
  matrix.load(stored, item.checkpoint > 0);
  if (snapshot >= item.start && snapshot < item.stop) item.save_window(rule, snapshot, snapshot_piece_at(rule.windows, item.slot, item.head));
  item.save_window(rule, item.stop, item.window);
  await_copy_groups<STAGES - 2>();
  __syncthreads();
  for (int i = 0; i < replayed; i++) matrix.replay(shared.updates[i]);

  Finisher previous(rule, item, -1, warp);
  int chunk = 0;
  for (; item.chunk_start(chunk) < item.stop; chunk++) {
    await_copy_groups<STAGES - 2>();
    __syncthreads();
    if (item.chunk_start(chunk) == snapshot) matrix.store(snapshot_piece_at(rule.matrices, item.slot, item.head));
    request_chunk(args, item, chunk + STAGES - 1, shared);
    take_chunk(matrix, shared.stages[chunk % STAGES], shared.outputs[chunk % 2], warp);
    previous.finish(rule, item.head, shared.outputs[1 - chunk % 2], shared.gain, warp);
    previous = Finisher(rule, item, chunk, warp);
  }
  matrix.store(stored);
  __syncthreads();
  previous.finish(rule, item.head, shared.outputs[1 - chunk % 2], shared.gain, warp);
}

KERNEL(delta_scan, THREADS, 1) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  const DeltaRule& rule = args.rule;
  const int warp = warp_id(), items = *args.segment_count * rule.heads;
  if (threadIdx.x < VALUE_DIM) shared.gain[threadIdx.x] = rule.gain[threadIdx.x];
  await_previous_kernel();
  // Many segments are single tokens, which have no chunk, so each lane looks at an item.
  for (int first = blockIdx.x; first < items; first += 32 * gridDim.x) {
    const int index = first + lane_id() * gridDim.x;
    const Segment segment = args.segments[min(index, items - 1) / rule.heads];
    const int start = rule.tokens[segment.first_token].position, stop = checkpoint_for(start + segment.count);
    for (uint32_t left = __ballot_sync(ALL_LANES, index < items && stop > start); left; left &= left - 1) {
      const auto its = [&](int value) { return __shfl_sync(ALL_LANES, value, __ffs(left) - 1); };
      run_item(args, {Sequence::of(rule, its(segment.slot), its(index) % rule.heads, its(segment.first_token), its(start)), its(stop)}, warp, shared);
    }
  }
}
