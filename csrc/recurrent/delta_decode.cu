// delta_decode: the convolution, the delta rule and the gated norm, one token after another. See delta_rule.cuh.
//
// Tokens:  all of each segment, or with `prefill` the last few, from the checkpoint that delta_scan left.
// Output:  with `inverse_perm`, its columns go where that says.
// Launch:  like gemv, half of each SM. A block takes *items* in turn: one head of one segment. It holds the item's matrix
//          in registers while the next one's arrives, and replays the first one's ring while the previous kernel runs.
// Order:   an update is applied by the same operations when it is new and when it is replayed, and a thread always has
//          the same elements. So a token's bits depend neither on the step nor on where the checkpoint is.
#include "recurrent/delta_rule.cuh"

struct Args {
  DeltaRule rule;
  const Segment* segments;
  const int* segment_count;
  const int* lengths;
  const int* inverse_perm;
  int purpose;
  int prefill;
  int draft_inputs;
};

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int ROWS = VALUE_DIM / 32, VEC4S = KEY_DIM / 32;  // A thread's part of the matrix. Eight lanes share a row.
constexpr int BATCH = SHARED_BYTES > 110000 ? WARPS : WARPS / 2;  // Tokens that are convolved at once.
static_assert(BATCH >= WINDOW, "only the first batch may read the window that its segment overwrites");
static_assert(TAPS * CHANNELS <= 8 * THREADS, "a thread copies one vec8 of the taps");
constexpr int STAGED_UPDATES = CHECKPOINT_TOKENS, LISTED_ITEMS = 16;
constexpr float SMALLEST_SCALE = 0x1p-40f;

struct Item : Sequence {
  float* matrix;
  const Element *earlier[WINDOW], *parts[3];  // The inputs before its start, or null for zeros; and those at it.
  int end;
  int new_checkpoint, snapshot;  // Positions before which the state is saved, or -1.
  bool first_use;
  float decay_rate, step_bias;
};

struct Shared {
  Run<float, 4> matrix[ROWS * VEC4S][THREADS];  // Each thread copies what it will read.
  Update updates[STAGED_UPDATES];
  alignas(16) Element taps[TAPS][CHANNELS], inputs[WINDOW + BATCH][CHANNELS], convolved[BATCH][CHANNELS];
  alignas(16) float outputs[BATCH][VALUE_DIM], gain[VALUE_DIM];
  struct alignas(16) {
    float normalizers[2], decay, beta;
  } scalars[BATCH];
  Item items[LISTED_ITEMS];
  int item_count;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ int first_row() { return threadIdx.x / 8 * ROWS; }
__device__ int first_column(int vec4) { return 32 * vec4 + threadIdx.x % 8 * 4; }

// Decays gather in a scale, which halves the arithmetic of an update. It is applied wherever a checkpoint could be.
struct Matrix {
  Run<float, 4> values[ROWS][VEC4S];
  float scale = 1;

  __device__ void take(const Shared& shared) {
#pragma unroll
    for (int i = 0; i < ROWS * VEC4S; i++) values[i / VEC4S][i % VEC4S] = shared.matrix[i][threadIdx.x];
  }

  __device__ void store(void* to) const {
#pragma unroll
    for (int i = 0; i < ROWS * VEC4S; i++)
      values[i / VEC4S][i % VEC4S].store(static_cast<float*>(to) + (first_row() + i / VEC4S) * KEY_DIM + first_column(i % VEC4S));
  }

  __device__ void apply_scale() {
#pragma unroll
    for (int i = 0; i < 4 * ROWS * VEC4S; i++) values[i / 4 / VEC4S][i / 4 % VEC4S][i % 4] = __fmul_rn(values[i / 4 / VEC4S][i / 4 % VEC4S][i % 4], scale);
    scale = 1;
  }

  __device__ void update(int position, const Element* key, Run<float, ROWS> value, float decay) {
    scale = __fmul_rn(scale, decay);
    if (scale < SMALLEST_SCALE || uint32_t(position + 1) % CHECKPOINT_TOKENS == 0) apply_scale();
    const float inverse = reciprocal_fast(scale);
#pragma unroll
    for (int row = 0; row < ROWS; row++) value[row] = __fmul_rn(value[row], inverse);
#pragma unroll
    for (int vec4 = 0; vec4 < VEC4S; vec4++) {
      const Elements<4> keys = Elements<4>::load(key + first_column(vec4));
#pragma unroll
      for (int i = 0; i < 4 * ROWS; i++) values[i % ROWS][vec4][i / ROWS] = fmaf(keys[i / ROWS], value[i % ROWS], values[i % ROWS][vec4][i / ROWS]);
    }
  }
};

// An item with no tokens has start == end.
__device__ Item describe(const Args& args, int index) {
  const DeltaRule& rule = args.rule;
  const int head = index % rule.heads;
  Segment segment = args.segments[index / rule.heads];
  if (args.purpose == DRAFT) segment.first_token = index / rule.heads * args.draft_inputs, segment.count = args.draft_inputs;
  const Token* tokens = rule.tokens + segment.first_token;
  const bool tentative = args.purpose == DRAFT || args.purpose == VERIFY;
  int count = tentative ? 0 : segment.count;
  while (count < segment.count && tokens[count].slot == segment.slot && !tokens[count].is_alternate) count++;
  if (count == 0) return {};

  const int slot = segment.slot, start = tokens[0].position;
  Item item = {Sequence::of(rule, slot, head, segment.first_token, start), reinterpret_cast<float*>(piece_at(rule.matrices, slot, head))};
  item.end = start + count;
  const int checkpoint = checkpoint_for(tentative ? args.lengths[slot] : item.end), snapshot = rule.snapshot_at[slot];
  if (args.prefill && checkpoint > start) item.first_token += checkpoint - start, item.start = item.checkpoint = checkpoint;
  item.new_checkpoint = checkpoint > item.checkpoint ? checkpoint : -1;
  item.snapshot = !tentative && snapshot >= item.start && snapshot < item.end ? snapshot : -1;
  item.first_use = start == rule.origins[slot];
  item.decay_rate = rule.decay_rates[head], item.step_bias = rule.step_biases[head];
#pragma unroll
  for (int i = 0; i < WINDOW; i++) item.earlier[i] = item.start - WINDOW + i < 0 ? nullptr : item.old_inputs(item.start - WINDOW + i);
#pragma unroll
  for (int part = 0; part < 3; part++) item.parts[part] = item.new_input(rule, item.start, part * KEY_DIM);
  return item;
}

__device__ void request_matrix(const Item& item, Shared& shared) {
  const float* from = item.matrix + first_row() * KEY_DIM + first_column(0);
  const bool valid = item.checkpoint > 0;
#pragma unroll
  for (int i = 0; i < ROWS * VEC4S; i++) copy_16(&shared.matrix[i][threadIdx.x], from + i / VEC4S * KEY_DIM + i % VEC4S * 32, valid);
}

// All else that no kernel of this step writes.
__device__ void request_past(const DeltaRule& rule, const Item& item, Shared& shared) {
  const int at = 8 * threadIdx.x;
  const Element *taps = rule.taps + item.head * TAPS * CHANNELS + at, *earlier = item.earlier[min(at / CHANNELS, WINDOW - 1)];
  item.request_updates(shared.updates, item.first_replayed(), min(STAGED_UPDATES, item.start - item.first_replayed()));
  if (at < TAPS * CHANNELS) copy_16(shared.taps[0] + at, taps, true);
  if (at < WINDOW * CHANNELS) copy_16(shared.inputs[0] + at, earlier ? earlier + at % CHANNELS : taps, earlier);
}

// The last warp has a token's two scalar inputs in each lane.
struct Scalars {
  Element beta, step;
};

// A warp copies one part of a head's channels, for two tokens at a time. A later batch needs the inputs before it again.
__device__ Scalars request_batch(const DeltaRule& rule, const Item& item, int first, int warp, Shared& shared) {
  const int offset = first - item.start, count = min(BATCH, item.end - first), part = warp % 4, at = lane_id() % 16 * 8;
  if (part < 3 && at < part_width(part)) {
    const Element* from = item.parts[part] + at;
    const int stride = part_stride(rule, part);
#pragma unroll 1
    for (int i = (offset ? -WINDOW : 0) + warp / 4 * 2 + lane_id() / 16; i < count; i += 4)
      copy_16(shared.inputs[WINDOW + i] + part * KEY_DIM + at, from + (offset + i) * stride, true);
  }
  if (warp < WARPS - 1 || lane_id() >= count) return {};
  const int64_t token = item.token_at(first + lane_id());
  return {rule.betas[token * rule.beta_stride + item.head], rule.steps[token * rule.step_stride + item.head]};
}

__device__ void await_requests() { await_copies(), __syncthreads(); }

__device__ void replay(const Item& item, Matrix& matrix, Shared& shared) {
  const int start = item.start, new_checkpoint = item.new_checkpoint;
  for (int position = item.first_replayed(), staged = 0; position < start; position++, staged++) {
    if (staged == STAGED_UPDATES) {
      __syncthreads();
      item.request_updates(shared.updates, position, start - position);
      await_requests();
      staged = 0;
    }
    if (position == new_checkpoint) await_previous_kernel(), matrix.store(item.matrix);
    const Update& update = shared.updates[staged];
    matrix.update(position, update.key, Run<float, ROWS>::load(update.value + first_row()), update.decay);
  }
}

// Before the segment's tokens overwrite the ring.
__device__ void save_windows(const DeltaRule& rule, const Item& item) {
  if (item.snapshot < 0 && item.new_checkpoint < 0 && !item.first_use) return;
  if (item.snapshot >= 0) item.save_window(rule, item.snapshot, snapshot_piece_at(rule.windows, item.slot, item.head));
  if (item.new_checkpoint >= 0) item.save_window(rule, item.new_checkpoint, item.window);
  // Or a draft model that skips a position could replay NaN.
  for (int i = threadIdx.x; item.first_use && i < sizeof(item.ring->tokens) / 16; i += THREADS) reinterpret_cast<uint4*>(item.ring)[i] = {};
  __syncthreads();
}

__device__ void convolve_batch(const Item& item, int first, int count, Scalars scalars, int warp, Shared& shared) {
  for (int unit = warp; unit < 3 * count; unit += WARPS) {
    const int token = unit / 3, part = unit % 3, channel = part * KEY_DIM + 4 * lane_id();
    auto& entry = item.ring->tokens[uint32_t(first + token) % RING_TOKENS];
    Elements<4> convolved = {};
    if (4 * lane_id() < part_width(part)) {
      Elements<4> taps[TAPS], inputs[TAPS];
#pragma unroll
      for (int tap = 0; tap < TAPS; tap++)
        taps[tap] = Elements<4>::load(shared.taps[tap] + channel), inputs[tap] = Elements<4>::load(shared.inputs[token + tap] + channel);
      convolved = Elements<4>::from(convolve(taps, inputs).values);
      convolved.store(shared.convolved[token] + channel);
      inputs[WINDOW].store(entry.inputs + channel);
      if (part == 1) convolved.store(entry.update.key + 4 * lane_id());
    }
    const float scale = normalizer(convolved, part == 0);
    if (part < 2 && lane_id() == 0) shared.scalars[token].normalizers[part] = scale;
  }
  if (warp < WARPS - 1 || lane_id() >= count) return;
  const float decay = exp2_fast(log2_decay(item.decay_rate, to_float(scalars.step) + item.step_bias));
  shared.scalars[lane_id()].decay = item.ring->tokens[uint32_t(first + lane_id()) % RING_TOKENS].update.decay = decay;
  shared.scalars[lane_id()].beta = sigmoid(to_float(scalars.beta));
}

// The output comes from the matrix before the update, so the last token's is left for the next step to replay.
__device__ void take_token(const Item& item, int position, int token, Matrix& matrix, Shared& shared) {
  const Element *query = shared.convolved[token], *key = query + KEY_DIM, *value = key + KEY_DIM;
  float by_query[ROWS] = {}, by_key[ROWS] = {}, overlap = 0;
#pragma unroll
  for (int vec4 = 0; vec4 < VEC4S; vec4++) {
    const Elements<4> queries = Elements<4>::load(query + first_column(vec4)), keys = Elements<4>::load(key + first_column(vec4));
#pragma unroll
    for (int i = 0; i < 4; i++) {
      overlap = fmaf(queries[i], keys[i], overlap);
#pragma unroll
      for (int row = 0; row < ROWS; row++) {
        by_query[row] = fmaf(matrix.values[row][vec4][i], queries[i], by_query[row]);
        by_key[row] = fmaf(matrix.values[row][vec4][i], keys[i], by_key[row]);
      }
    }
  }
  overlap = warp_sum<1, 8>(overlap);
  const auto scalars = shared.scalars[token];
  const float to_unit = scalars.normalizers[1], scale = matrix.scale * scalars.decay;
  const Elements<ROWS> values = Elements<ROWS>::load(value + first_row());
  Run<float, ROWS> update, output;
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    update[row] = scalars.beta * to_unit * fmaf(-scale * to_unit, warp_sum<1, 8>(by_key[row]), values[row]);
    output[row] = scalars.normalizers[0] * fmaf(overlap, update[row], scale * warp_sum<1, 8>(by_query[row]));
  }
  if (threadIdx.x % 8 == 0) {
    output.store(shared.outputs[token] + first_row());
    update.store(item.ring->tokens[uint32_t(position) % RING_TOKENS].update.value + first_row());
  }
  if (position + 1 < item.end) matrix.update(position, key, update, scalars.decay);
}

__device__ void run_items(const Args& args, int warp, Shared& shared) {
  const DeltaRule& rule = args.rule;
  const int item_count = shared.item_count;
  request_matrix(shared.items[0], shared);
  request_past(rule, shared.items[0], shared);
  Scalars scalars = {};
  for (int index = 0; index < item_count; index++) {
    const Item &item = shared.items[index], &next = shared.items[min(index + 1, LISTED_ITEMS - 1)];
    const bool has_next = index + 1 < item_count;
    await_requests();
    Matrix matrix;
    matrix.take(shared);
    if (has_next) request_matrix(next, shared);
    replay(item, matrix, shared);
    await_previous_kernel();

    for (int first = item.start; first < item.end; first += BATCH) {
      const int count = min(BATCH, item.end - first);
      const Elements<4> gates = warp < count ? load_gates(rule, item.token_at(first + warp), item.head) : Elements<4>{};
      if (index == 0 || first > item.start) scalars = request_batch(rule, item, first, warp, shared), await_requests();
      if (first == item.start) save_windows(rule, item);
      convolve_batch(item, first, count, scalars, warp, shared);
      __syncthreads();
      if (has_next && first + count == item.end) request_past(rule, next, shared), scalars = request_batch(rule, next, next.start, warp, shared);
#pragma unroll 1
      for (int position = first; position < first + count; position++) {
        if (position == item.snapshot) matrix.store(snapshot_piece_at(rule.matrices, item.slot, item.head));
        if (position == item.new_checkpoint) matrix.store(item.matrix);
        take_token(item, position, position - first, matrix, shared);
      }
      __syncthreads();
      if (warp >= count) continue;
      const Elements<4> output = gated_norm(shared.outputs[warp], shared.gain, gates, rule.eps);
      Element* row = rule.out + item.token_at(first + warp) * rule.heads * VALUE_DIM;
      if (lane_has_values()) output.store_permuted(row, item.head * VALUE_DIM + 4 * lane_id(), args.inverse_perm);
    }
    if (threadIdx.x == THREADS - 1) item.ring->checkpoint = max(item.checkpoint, item.new_checkpoint);
  }
}

SMALL_KERNEL(delta_decode, THREADS) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  release_next_kernel();
  // The step's tokens were finished before this chain of overlapping kernels began, so they may be read at once.
  const int warp = warp_id(), items = *args.segment_count * args.rule.heads;
  if (threadIdx.x < VALUE_DIM) shared.gain[threadIdx.x] = args.rule.gain[threadIdx.x];
  for (int first = blockIdx.x; first < items; first += LISTED_ITEMS * gridDim.x) {
    __syncthreads();
    if (warp == 0) {
      const int index = first + lane_id() * gridDim.x;
      const Item item = lane_id() < LISTED_ITEMS && index < items ? describe(args, index) : Item{};
      const uint32_t wanted = __ballot_sync(ALL_LANES, item.start < item.end);
      if (item.start < item.end) shared.items[__popc(wanted & ((1u << lane_id()) - 1))] = item;
      if (lane_id() == 0) shared.item_count = __popc(wanted);
    }
    __syncthreads();
    if (shared.item_count > 0) run_items(args, warp, shared);
  }
  // A block with no item waits too: if it left, two blocks of the next kernel could share its SM.
  await_previous_kernel();
}
