// latent_attention: absorbed queries attend to the pages in place. A latent is both most of the key and the value.
//
// Shapes:  queries [rows, heads, LATENT_DIM + ROPE_DIM]. The results are partials, one for each split.
// Launch:  like gemv, half of each SM. A block takes *items* in turn: one split, for a pack of 8 * OCTETS heads.
//          One warp loads pages, with no wait: see project_heads. Each of WARPS others owns 64 columns of the latent,
//          for both products. One more for each octet of heads keeps its softmax: it weighs a page while those add
//          the page before and score the page after.
// Order:   a score adds the warps' parts in order, and pages ascend. Both depend on the token's position alone.
#include "attention/head.cuh"
#include "common/ring.cuh"
#include "latent/latent.cuh"

struct Args {
  TmaMatrix keys;
  TmaMatrix latents;
  LatentPages pages;
  LatentWork work;
  Partials partials;
  const Element* queries;
  float scale;  // Times log2(e).
};

constexpr int STEPS = 4, KEY_STEPS = ceil_div(ROPE_DIM, 16 * WARPS);
constexpr int TMA_TILE_BYTES = PAGE_TOKENS * TMA_ROW_BYTES, LATENT_TILES = ceil_div(WARPS * CACHED_BYTES, 2);
constexpr int KEY_VEC8 = 8 * LATENT_TILES, PAGE_BYTES = (LATENT_TILES + 1) * TMA_TILE_BYTES;  // The key has the last tile.
static_assert(LATENT_DIM <= 64 * WARPS && ROPE_DIM <= 64);

// What one octet of heads needs to add a page: for lane (g, t), the factors of heads 2t and 2t + 1, and mma's weights.
struct alignas(16) Weights {
  float keep[2];
  uint32_t pairs[2];
};
// The two sides take turns with it, a page at a time.
struct Scratch {
  Run<float, 4> scores[OCTETS][WARPS][32];
  Weights weights[OCTETS][32];
  Run<float, 2> inverses[OCTETS][32];  // Of the weights' sums, with an item's last page.
  uint64_t scored, weighed;
};
using PageRing = Ring<least(12, (SHARED_BYTES - sizeof(Scratch) - 256) / PAGE_BYTES), PAGE_BYTES, WARPS>;
struct Shared {
  PageRing::Storage ring;
  Scratch scratch;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ int pack_count(const Args& args) { return ceil_div(args.partials.heads, 8 * OCTETS); }

__device__ void stream_pages(const Args& args, PageRing& ring, int items) {
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const LatentSplit split = args.work.splits[item / pack_count(args)];
    const int* table = args.pages.table + int64_t(split.slot) * args.pages.table_stride;
    const int end = ceil_div(split.end, PAGE_TOKENS);
    for (int first = split.begin / PAGE_TOKENS; first < end; first += 32) {
      const int rows = table[min(first + lane_id(), end - 1)] * args.pages.page_rows;
      for (int i = 0; i < min(32, end - first); i++) {
        const int row = __shfl_sync(ALL_LANES, rows, i);
        uint8_t* stage = ring.begin_fill(PAGE_BYTES);
        ring.copy_tma_tiles<PAGE_TOKENS, LATENT_TILES>(stage, args.latents, row, 0);
        ring.copy_tma_tiles<PAGE_TOKENS, 1>(stage + LATENT_TILES * TMA_TILE_BYTES, args.keys, row, 0);
        ring.end_fill();
      }
    }
  }
  ring.finish_filling();
}

__device__ uint8_t* page_vec8(uint8_t* page, int row, int vec8) { return page + tma_tiles_offset<PAGE_TOKENS>(row, vec8); }

// An alternate's own row is not in its page. Every warp writes the same bytes.
__device__ void patch_row(const Args& args, uint8_t* page, int row, int kv_index) {
  constexpr int LATENT_BYTES = LATENT_DIM * CACHED_BYTES, KEY_BYTES = ROPE_DIM * CACHED_BYTES;
  const int64_t from = pool_row(args.pages, kv_index);
  for (int vec8 = lane_id(); vec8 < LATENT_BYTES / 16; vec8 += 32)
    Elements<8>::load(args.pages.latents + from * LATENT_BYTES + 16 * vec8).store(page_vec8(page, row, vec8));
  if (lane_id() < KEY_BYTES / 16) Elements<8>::load(args.pages.keys + from * KEY_BYTES + 16 * lane_id()).store(page_vec8(page, row, KEY_VEC8 + lane_id()));
  fence_async_proxy();
  __syncwarp();
}

// Which of a step's 16 columns a lane's pair stands for. FP8 takes them in another order, so the queries do too.
__device__ int pair_column(int half) { return FP8_KV ? lane_id() % 4 * 4 + 2 * half : lane_id() % 4 * 2 + 8 * half; }

// COUNT steps of a page, from a vec8 on, with positions as the rows.
template <int COUNT> __device__ void load_steps(uint32_t (*a)[4], uint8_t* page, int vec8) {
  uint32_t loaded[4];
#pragma unroll
  for (int step = 0; step < COUNT; step++) {
    const int second = FP8_KV && COUNT == 1 ? 0 : lane_id() / 16;
    if (!FP8_KV || step % 2 == 0) load_matrices(loaded, page_vec8(page, lane_id() % 16, vec8 + CACHED_BYTES * step + second));
#pragma unroll
    for (int i = 0; i < 4; i++) a[step][i] = FP8_KV ? e4m3_pair(loaded[step % 2 * 2 + i % 2], i / 2 * 2, i / 2 * 2 + 1) : loaded[i];
  }
}

// Says that this warp has done its part, and has read all that the other side gave it.
__device__ void hand_over(uint64_t* barrier) {
  __syncwarp();
  if (lane_id() == 0) barrier_arrive(barrier);
}

struct Item {
  LatentSplit split;
  int first_head, heads;  // So many are left from the first. The pack's others are zeros, and are never output.
  int64_t first_partial;

  __device__ Item(const Args& args, int index) : split(args.work.splits[index / pack_count(args)]) {
    first_head = index % pack_count(args) * 8 * OCTETS, heads = args.partials.heads - first_head;
    first_partial = int64_t(index / pack_count(args)) * args.partials.heads + first_head;
  }
};

// Positions are the rows of each mma and heads its columns, so lane (g, t) has heads 2t and 2t + 1 of the octet.
__device__ void weigh(const Args& args, Scratch& scratch, const Item& item, int octet, int& phase) {
  const int lane = lane_id();
  float peak[2] = {-INFINITE, -INFINITE}, total[2] = {};
  for (int positions = item.split.end - item.split.begin; positions > 0; positions -= PAGE_TOKENS, phase ^= 1) {
    barrier_wait(&scratch.scored, phase);
    Run<float, 4> scores = scratch.scores[octet][0][lane];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++) {
      const Run<float, 4> part = scratch.scores[octet][warp][lane];
#pragma unroll
      for (int i = 0; i < 4; i++) scores[i] += part[i];
    }
#pragma unroll
    for (int i = 0; i < 4; i++) scores[i] = lane / 4 + i / 2 * 8 < positions ? __fmul_rn(scores[i], args.scale) : -INFINITE;
    Weights weights;
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float new_peak = fmaxf(peak[h], warp_max<4>(fmaxf(scores[h], scores[h + 2])));
      weights.keep[h] = exp2_fast(peak[h] - new_peak), peak[h] = new_peak;
      scores[h] = exp2_fast(scores[h] - new_peak), scores[h + 2] = exp2_fast(scores[h + 2] - new_peak);
      total[h] = fmaf(total[h], weights.keep[h], __fadd_rn(scores[h], scores[h + 2]));
    }
    weights.pairs[0] = transpose_matrix(pack(scores[0], scores[1]));
    weights.pairs[1] = transpose_matrix(pack(scores[2], scores[3]));
    scratch.weights[octet][lane] = weights;
    if (positions <= PAGE_TOKENS) {
      total[0] = warp_sum<4>(total[0]), total[1] = warp_sum<4>(total[1]);
      scratch.inverses[octet][lane] = {reciprocal_fast(total[0]), reciprocal_fast(total[1])};
    }
    hand_over(&scratch.weighed);
  }
#pragma unroll
  for (int h = 0; h < 2; h++)
    if (const int head = 8 * octet + 2 * lane + h; lane < 4 && head < item.heads)
      args.partials.logs[item.first_partial + head] = fmaf(__logf(total[h]), 1.4426950409f, peak[h]);
}

// One warp's columns of an item's queries, and of its weighted latents.
struct Columns {
  uint32_t queries[OCTETS][STEPS + KEY_STEPS][2];
  float values[OCTETS][STEPS][4] = {};
  const int warp;

  __device__ Columns(const Args& args, const Item& item, int warp) : warp(warp) {
    constexpr int WIDTH = LATENT_DIM + ROPE_DIM;
    const Element* own = args.queries + (int64_t(item.split.row) * args.partials.heads + item.first_head + lane_id() / 4) * WIDTH;
#pragma unroll
    for (int i = 0; i < OCTETS * (STEPS + KEY_STEPS) * 2; i++) {
      const int octet = i / 2 / (STEPS + KEY_STEPS), step = i / 2 % (STEPS + KEY_STEPS);
      const int column = (step < STEPS ? 64 * warp + 16 * step : LATENT_DIM + 16 * (warp + (step - STEPS) * WARPS)) + pair_column(i % 2);
      const bool inside = 8 * octet + lane_id() / 4 < item.heads && column < (step < STEPS ? LATENT_DIM : WIDTH);
      queries[octet][step][i % 2] = inside ? Elements<2>::load(own + 8 * octet * WIDTH + column).pairs[0] : 0;
    }
  }

  __device__ void score(Run<float, 4> (&scores)[OCTETS], uint8_t* page) const {
    uint32_t a[STEPS + KEY_STEPS][4];
    load_steps<STEPS>(a, page, 4 * CACHED_BYTES * warp);
#pragma unroll
    for (int step = 0; step < KEY_STEPS; step++)  // Past the key's end, the queries are zero.
      load_steps<1>(a + STEPS + step, page, KEY_VEC8 + CACHED_BYTES * min(warp + step * WARPS, 3));
#pragma unroll
    for (int i = 0; i < (STEPS + KEY_STEPS) * OCTETS; i++)
      mma(scores[i % OCTETS].values, a[i / OCTETS], queries[i % OCTETS][i / OCTETS][0], queries[i % OCTETS][i / OCTETS][1]);
  }

  // Here columns are the rows. FP8 leaves a step's even ones in rows g, and its odd ones in rows g + 8.
  __device__ void add(const Weights (&weights)[OCTETS], uint8_t* page, int positions) {
    // Unwritten positions may hold NaN, which a weight of zero would not cancel.
    const auto mask = [&](int first) { return first + 1 < positions ? 0xffffffff : first < positions ? 0xffffu : 0u; };
    const int lane = lane_id();
    const uint32_t masks[2] = {mask(lane % 4 * 2), mask(lane % 4 * 2 + 8)};
    uint32_t loaded[4];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (!FP8_KV || step % 2 == 0)
        load_matrices_transposed(loaded, page_vec8(page, lane % 8 + lane / 16 * 8, CACHED_BYTES * (STEPS * warp + step) + lane / 8 % 2));
      uint32_t a[4];
#pragma unroll
      for (int i = 0; i < 4; i++) a[i] = (FP8_KV ? e4m3_pair(loaded[step % 2 + i / 2 * 2], i % 2, i % 2 + 2) : loaded[i]) & masks[i / 2];
#pragma unroll
      for (int octet = 0; octet < OCTETS; octet++) {
#pragma unroll
        for (int i = 0; i < 4; i++) values[octet][step][i] *= weights[octet].keep[i % 2];
        mma(values[octet][step], a, weights[octet].pairs[0], weights[octet].pairs[1]);
      }
    }
  }

  __device__ void store(const Args& args, const Item& item, const Scratch& scratch) const {
    Element* means = args.partials.means + (item.first_partial + lane_id() / 4) * LATENT_DIM;
#pragma unroll
    for (int i = 0; i < OCTETS * STEPS; i++) {
      const int octet = i / STEPS, step = i % STEPS;
      const Run<float, 2> inverses = scratch.inverses[octet][lane_id()];
      const float* sums = values[octet][step];
      const uint32_t low = transpose_matrix(pack(sums[0] * inverses[0], sums[1] * inverses[1]));
      const uint32_t high = transpose_matrix(pack(sums[2] * inverses[0], sums[3] * inverses[1]));
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const Elements<2> pair{{FP8_KV ? permute_bytes(low, high, half ? 0x7632 : 0x5410) : half ? high : low}};
        const int column = 64 * warp + 16 * step + pair_column(half);
        if (8 * octet + lane_id() / 4 < item.heads && column < LATENT_DIM) pair.store(means + 8 * octet * LATENT_DIM + column);
      }
    }
  }
};

__device__ void attend(const Args& args, PageRing& ring, Scratch& scratch, const Item& item, int warp, int& phase) {
  Columns columns(args, item, warp);
  const int length = item.split.end - item.split.begin;
  uint8_t* earlier = nullptr;
  // A turn scores the page that has so many positions left, and adds the one before. The last only adds.
  for (int positions = length; positions > -PAGE_TOKENS; positions -= PAGE_TOKENS) {
    uint8_t* page = nullptr;
    Run<float, 4> scores[OCTETS] = {};
    if (positions > 0) {
      page = ring.begin_read();
      if (positions <= PAGE_TOKENS && item.split.spare_index >= 0) patch_row(args, page, positions - 1, item.split.spare_index);
      columns.score(scores, page);
    }
    if (positions < length) barrier_wait(&scratch.weighed, phase), phase ^= 1;
    Weights weights[OCTETS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      if (positions > 0) scratch.scores[octet][warp][lane_id()] = scores[octet];
      weights[octet] = scratch.weights[octet][lane_id()];
    }
    if (positions > 0) hand_over(&scratch.scored);
    if (positions < length) columns.add(weights, earlier, positions + PAGE_TOKENS), ring.release(1);
    if (positions > 0) ring.advance();
    earlier = page;
  }
  columns.store(args, item, scratch);
}

// The bound gives each thread 128 registers.
KERNEL(latent_attention, 512, 1) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  if (threadIdx.x == 0) barrier_init(&shared.scratch.scored, WARPS), barrier_init(&shared.scratch.weighed, OCTETS);
  PageRing ring(shared.ring);
  release_next_kernel();
  const int warp = warp_id(), items = args.work.counts[SPLIT_COUNT] * pack_count(args);
  if (warp == WARPS + OCTETS) return stream_pages(args, ring, items);
  for (int index = blockIdx.x, phase = 0; index < items; index += gridDim.x) {
    const Item item(args, index);
    await_previous_kernel();
    if (warp < WARPS) attend(args, ring, shared.scratch, item, warp, phase);
    else weigh(args, shared.scratch, item, warp - WARPS, phase);
  }
  await_previous_kernel();
}
