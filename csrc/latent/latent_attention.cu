// latent_attention: absorbed queries attend to the pages in place. A latent is both most of the key and the value.
//
// Shapes:  queries [rows, heads, LATENT_DIM + ROPE_DIM]. The results are partials, one for each split.
// Launch:  like gemv, half of each SM. A block takes *items* in turn: one split, for a pack of 8 * OCTETS heads.
//          One warp loads pages, with no wait: see project_heads. Each of the others owns 64 columns of the latent,
//          and so reads a page's bytes once, into registers that serve both products.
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

constexpr int THREADS = 32 * WARPS, STEPS = 4, KEY_STEPS = ceil_div(ROPE_DIM, 16 * WARPS);
constexpr int TMA_TILE_BYTES = PAGE_TOKENS * TMA_ROW_BYTES, LATENT_TILES = ceil_div(WARPS * CACHED_BYTES, 2);
constexpr int KEY_VEC8 = 8 * LATENT_TILES, PAGE_BYTES = (LATENT_TILES + 1) * TMA_TILE_BYTES;  // The key has the last tile.
static_assert(LATENT_DIM <= 64 * WARPS && ROPE_DIM <= 64 && OCTETS <= WARPS);

// What one octet of heads needs to add a page: for lane (g, t), the factors of heads 2t and 2t + 1, and mma's weights.
struct alignas(16) Weights {
  float keep[2];
  uint32_t pairs[2];
};
struct Scratch {
  Run<float, 4> scores[OCTETS][WARPS][32];
  Weights weights[OCTETS][32];
  Run<float, 2> inverses[OCTETS][32];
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

// The running softmax of one octet of heads, which the warp of that number keeps. Lane (g, t) has heads 2t and 2t + 1.
struct Softmax {
  float peak[2] = {-INFINITE, -INFINITE}, total[2] = {};

  __device__ Weights weigh(const Run<float, 4> (&parts)[WARPS][32], int positions, float scale) {
    Run<float, 4> scores = parts[0][lane_id()];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++) {
      const Run<float, 4> part = parts[warp][lane_id()];
#pragma unroll
      for (int i = 0; i < 4; i++) scores[i] += part[i];
    }
#pragma unroll
    for (int i = 0; i < 4; i++) scores[i] = lane_id() / 4 + i / 2 * 8 < positions ? __fmul_rn(scores[i], scale) : -INFINITE;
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
    return weights;
  }

  // Stores the logarithms for so many heads, and returns what divides their values.
  __device__ Run<float, 2> finish(float* logs, int heads) const {
    Run<float, 2> inverses;
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const float sum = warp_sum<4>(total[h]);
      if (lane_id() < 4 && 2 * lane_id() + h < heads) logs[2 * lane_id() + h] = fmaf(__logf(sum), 1.4426950409f, peak[h]);
      inverses[h] = reciprocal_fast(sum);
    }
    return inverses;
  }
};

__device__ void attend(const Args& args, PageRing& ring, Scratch& scratch, int item, int warp) {
  const int split_index = item / pack_count(args), first_head = item % pack_count(args) * 8 * OCTETS, lane = lane_id();
  const int heads = args.partials.heads - first_head;  // The pack's others are zeros, and are never output.
  const LatentSplit split = args.work.splits[split_index];
  await_previous_kernel();

  uint32_t queries[OCTETS][STEPS + KEY_STEPS][2];
  const Element* own = args.queries + (int64_t(split.row) * args.partials.heads + first_head + lane / 4) * (LATENT_DIM + ROPE_DIM);
#pragma unroll
  for (int i = 0; i < OCTETS * (STEPS + KEY_STEPS) * 2; i++) {
    const int octet = i / 2 / (STEPS + KEY_STEPS), step = i / 2 % (STEPS + KEY_STEPS);
    const int column = (step < STEPS ? 64 * warp + 16 * step : LATENT_DIM + 16 * (warp + (step - STEPS) * WARPS)) + pair_column(i % 2);
    const bool inside = 8 * octet + lane / 4 < heads && column < LATENT_DIM + (step < STEPS ? 0 : ROPE_DIM);
    queries[octet][step][i % 2] = inside ? Elements<2>::load(own + 8 * octet * (LATENT_DIM + ROPE_DIM) + column).pairs[0] : 0;
  }

  Softmax softmax;
  float values[OCTETS][STEPS][4] = {};
  const int64_t first_partial = int64_t(split_index) * args.partials.heads + first_head;
  for (int positions = split.end - split.begin; positions > 0; positions -= PAGE_TOKENS) {
    uint8_t* page = ring.begin_read();
    if (positions <= PAGE_TOKENS && split.spare_index >= 0) patch_row(args, page, positions - 1, split.spare_index);
    uint32_t a[STEPS + KEY_STEPS][4];
    load_steps<STEPS>(a, page, 4 * CACHED_BYTES * warp);
#pragma unroll
    for (int step = 0; step < KEY_STEPS; step++)  // Past the key's end, the queries are zero.
      load_steps<1>(a + STEPS + step, page, KEY_VEC8 + CACHED_BYTES * min(warp + step * WARPS, 3));
    Run<float, 4> scores[OCTETS] = {};
#pragma unroll
    for (int i = 0; i < (STEPS + KEY_STEPS) * OCTETS; i++)
      mma(scores[i % OCTETS].values, a[i / OCTETS], queries[i % OCTETS][i / OCTETS][0], queries[i % OCTETS][i / OCTETS][1]);
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) scratch.scores[octet][warp][lane] = scores[octet];
    ring.end_read();
    sync_first<THREADS>();

    if (warp < OCTETS) {
      scratch.weights[warp][lane] = softmax.weigh(scratch.scores[warp], positions, args.scale);
      if (positions <= PAGE_TOKENS) scratch.inverses[warp][lane] = softmax.finish(args.partials.logs + first_partial + 8 * warp, heads - 8 * warp);
    }
    // Now columns become the rows. Unwritten positions may hold NaN, which a weight of zero would not cancel.
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const auto turned = [&](int i) { return transpose_matrix(lane / 4 + i % 2 * 8 < positions ? a[step][i] : 0); };
      const uint32_t corner = turned(1);
      a[step][0] = turned(0), a[step][1] = turned(2), a[step][2] = corner, a[step][3] = turned(3);
    }
    sync_first<THREADS>();

#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
      const Weights weights = scratch.weights[octet][lane];
#pragma unroll
      for (int step = 0; step < STEPS; step++) {
#pragma unroll
        for (int i = 0; i < 4; i++) values[octet][step][i] *= weights.keep[i % 2];
        mma(values[octet][step], a[step], weights.pairs[0], weights.pairs[1]);
      }
    }
  }

  Element* means = args.partials.means + (first_partial + lane / 4) * LATENT_DIM;
#pragma unroll
  for (int octet = 0; octet < OCTETS; octet++) {
    const Run<float, 2> inverses = scratch.inverses[octet][lane];
#pragma unroll
    for (int i = 0; i < 2 * STEPS; i++) {
      const float* sums = values[octet][i / 2] + i % 2 * 2;
      const Elements<2> pair{{transpose_matrix(pack(sums[0] * inverses[0], sums[1] * inverses[1]))}};
      const int column = 64 * warp + i / 2 * 16 + pair_column(i % 2);
      if (8 * octet + lane / 4 < heads && column < LATENT_DIM) pair.store(means + 8 * octet * LATENT_DIM + column);
    }
  }
}

// The bound gives each thread 128 registers.
KERNEL(latent_attention, 512, 1) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  PageRing ring(shared.ring);
  release_next_kernel();
  const int warp = warp_id(), items = args.work.counts[SPLIT_COUNT] * pack_count(args);
  if (warp == WARPS) return stream_pages(args, ring, items);
  for (int item = blockIdx.x; item < items; item += gridDim.x) attend(args, ring, shared.scratch, item, warp);
  await_previous_kernel();
}
