// decode_attention: each token attends to its sequence up to itself, reading the pages in place.
//
// Shapes:  out [tokens, query_heads * VALUE_DIM]. With `inverse_perm`, its columns go where that says.
// PREPARE: also does prepare_qkv's work, which is sound when no two tokens are of one sequence. Pages then load
//          while the previous kernel still runs, and the token's own key and value are patched into the copy.
// Launch:  like gemv, half of each SM. A block takes *items* in turn: one split of one token, for a pack
//          of up to PACK query heads that share a KV head. One warp loads; the others each take a page of a stage.
// Order:   a warp folds its pages in order, then the warps are merged in order, then a token's splits, by the
//          block that finishes last. All of it depends on the token's position alone.
#include "attention/heads.cuh"
#include "common/ring.cuh"

struct Args {
  TmaMatrix keys;
  TmaMatrix values;
  Heads heads;
  const Split* splits;
  const int* split_count;
  float* partials;  // [splits, query_heads, PARTIAL_FLOATS]
  int* counters;    // [splits, packs]; zero before and after.
  const int* inverse_perm;
  Element* out;
  int page_stride;
};

constexpr int THREADS = 32 * WARPS, STAGE_TOKENS = WARPS * PAGE_TOKENS;
constexpr int KEY_STEPS = ceil_div(KEY_DIM, 16), VALUE_STEPS = ceil_div(VALUE_DIM, 16);
constexpr int TMA_TILE_BYTES = PAGE_TOKENS * TMA_ROW_BYTES;
constexpr int PAGE_BYTES = ceil_div(most(KEY_DIM, VALUE_DIM) * CACHED_BYTES, TMA_ROW_BYTES) * TMA_TILE_BYTES;
constexpr int PARTIAL_FLOATS = 16 * VALUE_STEPS + 4;  // Weighted values, then the largest score and the weights' sum.
constexpr int MERGED_HEADS = least(PACK, most(1, 512 / VALUE_DIM));  // At a time, as shared memory allows.

struct Scratch {
  alignas(16) float partial[WARPS][MERGED_HEADS][PARTIAL_FLOATS];
  alignas(16) Element queries[PACK][16 * KEY_STEPS + (FP8_KV ? 16 : 8)];
  alignas(16) uint8_t key[KEY_DIM * CACHED_BYTES], value[VALUE_DIM * CACHED_BYTES];
  bool finished_last;
};
constexpr int RING_STAGES = least(8, (SHARED_BYTES - sizeof(Scratch) - 256) / (WARPS * PAGE_BYTES));
using PageRing = Ring<RING_STAGES, WARPS * PAGE_BYTES, WARPS>;
struct Shared {
  PageRing::Storage ring;
  Scratch scratch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ int pack_count(const Args& args) { return args.heads.kv_heads * ceil_div(args.heads.group, PACK); }

struct Item {
  Split split;
  int split_index, pack, kv_head, first_head, begin_head, end_head;  // Heads begin to end of the pack are this rank's.

  __device__ Item(const Args& args, int index) {
    const int packs_per_head = ceil_div(args.heads.group, PACK);
    split_index = index / pack_count(args), pack = index % pack_count(args);
    split = args.splits[split_index];
    kv_head = pack / packs_per_head;
    const int in_group = pack % packs_per_head * PACK;
    first_head = kv_head * args.heads.group - args.heads.skew + in_group;
    begin_head = max(0, -first_head);
    end_head = min(min(PACK, args.heads.group - in_group), args.heads.query_heads - first_head);
  }
  __device__ bool has(int head) const { return head >= begin_head && head < end_head; }
};

// Whether the token's own key and value are missing from the pages as they are loaded.
__device__ bool appends(const Args& args, const Item& item) {
  return (PREPARE ? args.heads.keys != nullptr : item.split.token.is_alternate) && item.split.index + 1 == item.split.count;
}

template <int DIM> __device__ void load_stage(PageRing& ring, const TmaMatrix& pages, int first_row, int count) {
  constexpr int TMA_TILES = ceil_div(DIM * CACHED_BYTES, TMA_ROW_BYTES);
  uint8_t* stage = ring.begin_fill(count * TMA_TILES * TMA_TILE_BYTES);
  for (int i = 0; i < count; i++)
    ring.copy_tma_tiles<PAGE_TOKENS, TMA_TILES>(stage + i * PAGE_BYTES, pages, __shfl_sync(ALL_LANES, first_row, i), 0, true);
  ring.end_fill();
}

__device__ void stream_pages(const Args& args, PageRing& ring, int items) {
  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item item(args, index);
    const int* table = args.heads.page_table + int64_t(item.split.token.slot) * args.page_stride;
    const auto page_of_lane = [&](int start) {
      const int position = start + lane_id() * PAGE_TOKENS;
      return position < item.split.end ? table[position / PAGE_TOKENS] : 0;
    };
    int page = page_of_lane(item.split.begin);
    for (int start = item.split.begin; start < item.split.end; start += STAGE_TOKENS) {
      const int count = min(WARPS, ceil_div(item.split.end - start, PAGE_TOKENS));
      const int first_row = item.kv_head * args.heads.head_rows + page * args.heads.page_rows;
      page = page_of_lane(start + STAGE_TOKENS);
      load_stage<KEY_DIM>(ring, args.keys, first_row, count);
      load_stage<VALUE_DIM>(ring, args.values, first_row, count);
    }
  }
  ring.finish_filling();
}

// Brings into L2 the first pages that do not fit in the ring, while the previous kernel leaves memory idle.
__device__ void prefetch_pages(const Args& args, const Item& item) {
#if TMA
  const int position = item.split.begin + RING_STAGES / 2 * STAGE_TOKENS + lane_id() * PAGE_TOKENS;
  if (lane_id() >= WARPS || position >= item.split.end) return;
  const int kv_index = item.split.token.slot * args.page_stride * PAGE_TOKENS + position;
  prefetch_bulk(key_at(args.heads, item.kv_head, kv_index), PAGE_TOKENS * KEY_DIM * CACHED_BYTES);
  prefetch_bulk(value_at(args.heads, item.kv_head, kv_index), PAGE_TOKENS * VALUE_DIM * CACHED_BYTES);
#endif
}

template <int BYTES> __device__ void stage_row(uint8_t (&to)[BYTES], const uint8_t* from) {
  for (int at = 16 * lane_id(); at < BYTES; at += 512) Elements<8>::load(from + at).store(to + at);
}

__device__ void stage_heads(const Args& args, const Item& item, int warp, Scratch& scratch) {
  const Heads& heads = args.heads;
  const Token& token = item.split.token;
  const int index = item.split.token_index;
  for (int head = warp; head < PACK + 2; head += WARPS) {
    if (item.has(head)) {
      const int ours = item.first_head + head;
      const auto query = PREPARE ? rotated<false>(heads, token, index, ours) : Head<KEY_DIM>(query_of(heads, index, ours));
      query.store<16 * KEY_STEPS>(scratch.queries[head]);
    } else if (!PREPARE && appends(args, item)) {
      if (head == PACK) stage_row(scratch.key, key_at(heads, item.kv_head, token.kv_index));
      if (head == PACK + 1) stage_row(scratch.value, value_at(heads, item.kv_head, token.kv_index));
    } else if (appends(args, item)) {
      if (head == PACK) append_key(heads, token, index, item.kv_head).store_cached(scratch.key, heads.key_factor);
      if (head == PACK + 1) append_value(heads, token, index, item.kv_head).store_cached(scratch.value, heads.value_factor);
    }
  }
}

__device__ uint8_t* page_vec8(uint8_t* page, int row, int vec8) { return page + tma_tiles_offset<PAGE_TOKENS>(row, vec8); }

template <int BYTES> __device__ void patch_row(uint8_t* page, int row, const uint8_t (&head)[BYTES]) {
  for (int vec8 = lane_id(); vec8 < BYTES / 16; vec8 += 32) Elements<8>::load(head + 16 * vec8).store(page_vec8(page, row, vec8));
  fence_async_proxy();
  __syncwarp();
}

// A warp's running softmax. Positions are the rows of each mma and heads its columns, so lane (g, t) has heads 2t
// and 2t + 1.
struct Softmax {
  float peak[2] = {-INFINITE, -INFINITE}, total[2] = {}, values[VALUE_STEPS][4] = {};
  uint32_t weights[2];

  // The page's rows `first` to `end` count. FP8 takes a step's columns in another order, the queries' too.
  __device__ void weigh(uint8_t* keys, const Element* query, int first, int end, const Heads& heads) {
    float halves[2][4] = {};
    uint32_t loaded[4];
#pragma unroll
    for (int step = 0; step < KEY_STEPS; step++) {
      if (!FP8_KV || step % 2 == 0) load_matrices(loaded, page_vec8(keys, lane_id() % 16, CACHED_BYTES * step + lane_id() / 16));
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; i++) a[i] = FP8_KV ? e4m3_pair(loaded[step % 2 * 2 + i % 2], i / 2 * 2, i / 2 * 2 + 1) : loaded[i];
      const uint32_t* pairs = reinterpret_cast<const uint32_t*>(query + 16 * step) + lane_id() % 4 * (FP8_KV ? 2 : 1);
      mma(halves[step % 2], a, pairs[0], pairs[FP8_KV ? 1 : 4]);
    }
    float scores[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = lane_id() / 4 + i / 2 * 8;
      scores[i] = row >= first && row < end ? score_of(heads, halves[0][i] + halves[1][i]) : -INFINITE;
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float new_peak = fmaxf(peak[h], warp_max<4>(fmaxf(scores[h], scores[h + 2]))), keep = exp2_fast(peak[h] - new_peak);
      peak[h] = new_peak;
      scores[h] = exp2_fast(scores[h] - new_peak), scores[h + 2] = exp2_fast(scores[h + 2] - new_peak);
      total[h] = fmaf(total[h], keep, __fadd_rn(scores[h], scores[h + 2]));
#pragma unroll
      for (int step = 0; step < VALUE_STEPS; step++) values[step][h] *= keep, values[step][h + 2] *= keep;
    }
    weights[0] = transpose_matrix(pack(scores[0], scores[1]));
    weights[1] = transpose_matrix(pack(scores[2], scores[3]));
  }

  __device__ void accumulate(uint8_t* page, int positions) {
    // Unwritten positions may hold NaN, which a weight of zero would not cancel.
    const auto mask = [&](int first) { return first + 1 < positions ? 0xffffffff : first < positions ? 0xffffu : 0u; };
    const uint32_t low = mask(lane_id() % 4 * 2), high = mask(lane_id() % 4 * 2 + 8);
    uint32_t loaded[4];
#pragma unroll
    for (int step = 0; step < VALUE_STEPS; step++) {
      if (!FP8_KV || step % 2 == 0)
        load_matrices_transposed(loaded, page_vec8(page, lane_id() % 8 + lane_id() / 16 * 8, CACHED_BYTES * step + lane_id() / 8 % 2));
      uint32_t a[4];  // FP8 leaves a step's even columns in rows g, and its odd ones in rows g + 8.
#pragma unroll
      for (int i = 0; i < 4; i++) a[i] = FP8_KV ? e4m3_pair(loaded[step % 2 + i / 2 * 2], i % 2, i % 2 + 2) : loaded[i];
      a[0] &= low, a[1] &= low, a[2] &= high, a[3] &= high;
      mma(values[step], a, weights[0], weights[1]);
    }
  }

  __device__ void publish(float (&partial)[MERGED_HEADS][PARTIAL_FLOATS], int first_head) const {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int head = lane_id() % 4 * 2 + h - first_head, g = lane_id() / 4;
      const float sum = warp_sum<4>(total[h]);
      if (head < 0 || head >= MERGED_HEADS) continue;
#pragma unroll
      for (int i = 0; i < 2 * VALUE_STEPS; i++)
        partial[head][i / 2 * 16 + (FP8_KV ? 2 * g + i % 2 : g + i % 2 * 8)] = values[i / 2][h + i % 2 * 2];
      if (g == 0) partial[head][PARTIAL_FLOATS - 4] = peak[h], partial[head][PARTIAL_FLOATS - 3] = sum;
    }
  }
};

// Four columns of one head, merged over `count` partial results, BATCH of them loaded at a time.
template <int BATCH> struct Merged {
  float peak = -INFINITE, total = 0, values[4] = {};

  __device__ Merged(const float* first, int64_t stride, int count, int column) {
    for (int base = 0; base < count; base += BATCH) {
      float2 statistics[BATCH];
      float4 part[BATCH];
      float new_peak = peak;
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const float* partial = first + min(base + i, count - 1) * stride;
        statistics[i] = *reinterpret_cast<const float2*>(partial + PARTIAL_FLOATS - 4);
        part[i] = *reinterpret_cast<const float4*>(partial + column);
        new_peak = fmaxf(new_peak, statistics[i].x);
      }
      const float keep = exp2_fast(peak - new_peak);
      peak = new_peak, total = __fmul_rn(total, keep);
#pragma unroll
      for (int j = 0; j < 4; j++) values[j] = __fmul_rn(values[j], keep);
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const float weight = base + i < count ? exp2_fast(statistics[i].x - peak) : 0;
        total = fmaf(statistics[i].y, weight, total);
#pragma unroll
        for (int j = 0; j < 4; j++) values[j] = fmaf((&part[i].x)[j], weight, values[j]);
      }
    }
  }

  __device__ void store_partial(float* partial, int column) const {
    *reinterpret_cast<float4*>(partial + column) = {values[0], values[1], values[2], values[3]};
    if (column == 0) *reinterpret_cast<float2*>(partial + PARTIAL_FLOATS - 4) = {peak, total};
  }

  __device__ void store_output(const Args& args, int64_t token, int head, int column) const {
    output_of<4>(args.heads, token, head, column, values, output_scale(args.heads, head, peak, total))
        .store_permuted(args.out + token * args.heads.query_heads * VALUE_DIM, head * VALUE_DIM + column, args.inverse_perm);
  }
};

__device__ void merge(const Args& args, const Item& item, const Softmax& softmax, int warp, Scratch& scratch) {
  constexpr int VEC4S = VALUE_DIM / 4;
  const Split& split = item.split;
  const int64_t split_stride = args.heads.query_heads * PARTIAL_FLOATS;
  float* partials = args.partials + (item.split_index - split.index) * split_stride + item.first_head * PARTIAL_FLOATS;
#pragma unroll
  for (int first = 0; first < PACK; first += MERGED_HEADS) {
    if (first > 0) sync_first<THREADS>();
    softmax.publish(scratch.partial[warp], first);
    sync_first<THREADS>();
    for (int i = threadIdx.x; i < MERGED_HEADS * VEC4S; i += THREADS) {
      const int head = first + i / VEC4S, column = i % VEC4S * 4;
      if (!item.has(head)) continue;
      const Merged<WARPS> merged(scratch.partial[0][head - first], MERGED_HEADS * PARTIAL_FLOATS, WARPS, column);
      if (split.count == 1) merged.store_output(args, split.token_index, item.first_head + head, column);
      else merged.store_partial(partials + split.index * split_stride + head * PARTIAL_FLOATS, column);
    }
  }
  if (split.count == 1) return;

  sync_first<THREADS>();
  if (threadIdx.x == 0) {
    int* counter = args.counters + (item.split_index - split.index) * pack_count(args) + item.pack;
    __threadfence();
    scratch.finished_last = atomicAdd(counter, 1) == split.count - 1;
    if (scratch.finished_last) *counter = 0, __threadfence();
  }
  sync_first<THREADS>();
  if (!scratch.finished_last) return;
  for (int i = threadIdx.x; i < PACK * VEC4S; i += THREADS) {
    const int head = i / VEC4S, column = i % VEC4S * 4;
    if (item.has(head))
      Merged<8>(partials + head * PARTIAL_FLOATS, split_stride, split.count, column)
          .store_output(args, split.token_index, item.first_head + head, column);
  }
}

SMALL_KERNEL(decode_attention, THREADS + 32) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  Scratch& scratch = shared.scratch;
  PageRing ring(shared.ring);
  release_next_kernel();
  // The splits were finished before this chain of overlapping kernels began, so they may be read at once.
  const int warp = warp_id(), items = *args.split_count * pack_count(args);
  if (warp == WARPS) {
    if (!PREPARE || !args.heads.keys) await_previous_kernel();
    return stream_pages(args, ring, items);
  }
  // A block with no item waits too: if it left, two blocks of the next kernel could share its SM.
  if (blockIdx.x >= items) return await_previous_kernel();
  if (warp == 0 && items <= gridDim.x) prefetch_pages(args, Item(args, blockIdx.x));  // With more, memory is busy.

  for (int index = blockIdx.x; index < items; index += gridDim.x) {
    const Item item(args, index);
    if (index == blockIdx.x) await_previous_kernel();
    stage_heads(args, item, warp, scratch);
    sync_first<THREADS>();
    // An absent head's column computes on whatever is there, and is never output.
    const Element* query = scratch.queries[min(lane_id() / 4, PACK - 1)];
    Softmax softmax;
    for (int start = item.split.begin; start < item.split.end; start += STAGE_TOKENS) {
      const int positions = item.split.end - start - warp * PAGE_TOKENS;
      const bool patch = appends(args, item) && positions <= PAGE_TOKENS;
      uint8_t* page = ring.begin_read() + warp * PAGE_BYTES;
      if (positions > 0) {
        if (patch) patch_row(page, positions - 1, scratch.key);
        softmax.weigh(page, query, item.split.first - start - warp * PAGE_TOKENS, positions, args.heads);
      }
      ring.end_read();
      page = ring.begin_read() + warp * PAGE_BYTES;
      if (positions > 0) {
        if (patch) patch_row(page, positions - 1, scratch.value);
        softmax.accumulate(page, positions);
      }
      ring.end_read();
    }
    merge(args, item, softmax, warp, scratch);
  }
}
