// prefill_attention: dense causal attention for the segments that begin_step cut into query tiles.
//
// Shapes:  as in decode_attention; prepare_qkv has run.
// Pages:   64 keys whose pages are consecutive are one copy; otherwise their pages are gathered into the same place.
//          A slot whose first page is negative is left out.
// Launch:  one block an SM. A block takes *items* in turn: 16 * WARPS queries of one head, for 128 value columns.
//          Each warp owns 16 queries. With WGMMA, one warpgroup's softmax hides behind the other's wgmmas.
// Order:   keys ascend. A token's bits depend on where its chunk begins.
#include "attention/heads.cuh"
#include "common/ring.cuh"

struct Args {
  TmaMatrix keys;
  TmaMatrix values;
  TmaMatrix key_runs;  // The same two, in TMA tiles of 64 rows.
  TmaMatrix value_runs;
  Heads heads;
  const QueryTile* tiles;
  const int* tile_count;
  Element* out;
  int page_stride;
};

constexpr int KEYS = 64, PAGES = KEYS / PAGE_TOKENS, TMA_TILE_BYTES = KEYS * TMA_ROW_BYTES;
// A stage holds one *part* of 64 keys or values: up to 128 of their columns.
constexpr int TMA_TILES = most(KEY_DIM, VALUE_DIM) > 64 ? 2 : 1, PART = 64 * TMA_TILES;
constexpr int KEY_STEPS = ceil_div(KEY_DIM, 16), KEY_PARTS = ceil_div(KEY_DIM, PART), VALUE_PARTS = ceil_div(VALUE_DIM, PART);
constexpr int QUERY_STRIDE = 16 * KEY_STEPS + 8, WARP_QUERY_BYTES = 32 * QUERY_STRIDE;
constexpr int LOADERS = FP8_KV ? PAGES : 1;  // FP8 is widened on its way in, a page to a warp.

using PageRing = Ring<least(8, (SHARED_BYTES - WARPS * WARP_QUERY_BYTES - 256) / (TMA_TILES * TMA_TILE_BYTES)), TMA_TILES * TMA_TILE_BYTES, WARPS,
                      FP8_KV ? 32 * LOADERS : 0>;
struct Shared {
  PageRing::Storage ring;
  alignas(16) Element queries[WARPS][16][QUERY_STRIDE];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Item {
  QueryTile queries;
  int head, value_part, begin, end;
};

// A segment's later tiles are the slowest. They go first, dealt to the blocks back and forth to even out the load.
template <class Visit> __device__ void each_item(const Args& args, Visit visit) {
  constexpr int CUTS = QUERY_TILE / (16 * WARPS);
  const int per_tile = args.heads.query_heads * VALUE_PARTS * CUTS, items = *args.tile_count * per_tile;
  for (int wave = 0; wave * gridDim.x < items; wave++) {
    const int index = items - 1 - wave * gridDim.x - (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index < 0) break;
    const QueryTile tile = args.tiles[index / per_tile];
    const int skipped = index % CUTS * 16 * WARPS, count = min(16 * WARPS, tile.count - skipped);
    const int position = tile.first_position + skipped, first = max(0, position + 1 - args.heads.window);
    if (count > 0 && args.heads.page_table[int64_t(tile.slot) * args.page_stride] >= 0)
      visit(Item{{tile.slot, tile.first_token + skipped, position, count}, index % per_tile / (CUTS * VALUE_PARTS),
                 index / CUTS % VALUE_PARTS, first - first % PAGE_TOKENS, position + count});
  }
}

// Lane i has the pool row at which page i % 4 starts.
__device__ void load_part(PageRing& ring, const TmaMatrix& pages, const TmaMatrix& runs, int row, int part, int loader) {
  uint8_t* stage = ring.begin_fill(TMA_TILES * TMA_TILE_BYTES);
  const int first_row = __shfl_sync(ALL_LANES, row, loader);
  if constexpr (FP8_KV) {
    uint2 codes[4 * TMA_TILES];
    const int vec8 = lane_id() % (8 * TMA_TILES), column = part * PART + 8 * vec8;
    const auto key = [&](int i) { return (32 * i + lane_id()) / (8 * TMA_TILES); };
#pragma unroll
    for (int i = 0; i < 4 * TMA_TILES; i++)
      codes[i] = column / 2 < pages.columns ? *reinterpret_cast<const uint2*>(pages.values + int64_t(first_row + key(i)) * pages.columns + column / 2) : uint2{};
#pragma unroll
    for (int i = 0; i < 4 * TMA_TILES; i++)
      Elements<8>{{e4m3_pair(codes[i].x, 0, 1), e4m3_pair(codes[i].x, 2, 3), e4m3_pair(codes[i].y, 0, 1), e4m3_pair(codes[i].y, 2, 3)}}
          .store(stage + tma_tiles_offset<KEYS>(loader * PAGE_TOKENS + key(i), vec8));
  } else if (__all_sync(ALL_LANES, row == first_row + lane_id() % PAGES * PAGE_TOKENS)) {
    ring.copy_tma_tiles<KEYS, TMA_TILES>(stage, runs, first_row, part * PART);
  } else {
    for (int page = 0; page < PAGES; page++)
      ring.copy_tma_tiles<PAGE_TOKENS, TMA_TILES, KEYS>(stage + page * PAGE_TOKENS * TMA_ROW_BYTES, pages, __shfl_sync(ALL_LANES, row, page), part * PART);
  }
  ring.end_fill();
}

__device__ void stream_pages(const Args& args, PageRing& ring, const Item& item, int loader) {
  const int* table = args.heads.page_table + int64_t(item.queries.slot) * args.page_stride;
  const int kv_head = (item.head + args.heads.skew) / args.heads.group;
  // Past the end, the last page stands in: it is finite, and masked.
  const auto page_at = [&](int start) { return table[min(start + lane_id() % PAGES * PAGE_TOKENS, item.end - 1) / PAGE_TOKENS]; };
  int page = page_at(item.begin);
  await_previous_kernel();
  for (int start = item.begin; start < item.end; start += KEYS) {
    const int row = kv_head * args.heads.head_rows + page * args.heads.page_rows;
    page = page_at(start + KEYS);
    for (int part = 0; part < KEY_PARTS; part++) load_part(ring, args.keys, args.key_runs, row, part, loader);
    load_part(ring, args.values, args.value_runs, row, item.value_part, loader);
  }
}

// c += a times a stage: its transpose for keys, as it is for VALUES.
template <bool VALUES, int TILES, int STEPS>
__device__ void multiply(float (&c)[TILES][4], uint32_t (&a)[STEPS][4], int steps, const uint8_t* stage) {
#if WGMMA
  pin(c), pin(a);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < steps; step++)
    wgmma<8 * TILES, VALUES>(c, a[step], stage, VALUES ? step * 16 * TMA_ROW_BYTES : step / 4 * TMA_TILE_BYTES + step % 4 * 32);
  wgmma_commit();
  wgmma_wait();
  pin(c);
#else
  const int lane = lane_id();
#pragma unroll
  for (int step = 0; step < steps; step++)
#pragma unroll
    for (int tile = 0; tile < TILES; tile += 2) {
      uint32_t b[4];
      if (VALUES) load_matrices_transposed(b, stage + tma_tiles_offset<KEYS>(16 * step + lane % 16, tile + lane / 16));
      else load_matrices(b, stage + tma_tiles_offset<KEYS>(8 * tile + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
      mma(c[tile], a[step], b[0], b[1]);
      mma(c[tile + 1], a[step], b[2], b[3]);
    }
#endif
}

// A warp's running softmax. Lane (g, t) has queries g and g + 8.
struct Softmax {
  float peak[2] = {-1e30f, -1e30f}, total[2] = {}, values[PART / 8][4] = {};  // A window may hide a whole stage.

  // `behind` is how far the warp's first query is past the stage's first key.
  __device__ void weigh(float (&scores)[KEYS / 8][4], const Heads& heads, int behind, uint32_t (&weights)[KEYS / 16][4]) {
    const float scale = heads.softcap ? 1 : heads.scale;
    if (heads.softcap)
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) scores[i / 4][i % 4] = score_of(heads, scores[i / 4][i % 4]);
    if (behind < KEYS - 1 || behind + 15 >= heads.window)
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) {
        const uint32_t distance = behind + lane_id() / 4 + i % 4 / 2 * 8 - (i / 4 * 8 + lane_id() % 4 * 2 + i % 2);
        if (distance >= heads.window) scores[i / 4][i % 4] = -INFINITE;
      }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float largest = -INFINITE;
#pragma unroll
      for (int tile = 0; tile < KEYS / 8; tile++) largest = fmaxf(largest, fmaxf(scores[tile][2 * half], scores[tile][2 * half + 1]));
      const float new_peak = fmaxf(peak[half], warp_max<1, 4>(largest) * scale), keep = exp2_fast(peak[half] - new_peak);
      peak[half] = new_peak, total[half] *= keep;
#pragma unroll
      for (int tile = 0; tile < KEYS / 8; tile++) {
        const float first = exp2_fast(fmaf(scores[tile][2 * half], scale, -new_peak));
        const float second = exp2_fast(fmaf(scores[tile][2 * half + 1], scale, -new_peak));
        total[half] += first + second;
        weights[tile / 2][tile % 2 * 2 + half] = pack(first, second);
      }
#pragma unroll
      for (int tile = 0; tile < PART / 8; tile++) values[tile][2 * half] *= keep, values[tile][2 * half + 1] *= keep;
    }
  }
};

__device__ void attend(const Args& args, PageRing& ring, const Item& item, int warp, Element (&staged)[16][QUERY_STRIDE]) {
  const Heads& heads = args.heads;
  const int first_token = item.queries.first_token + 16 * warp, count = item.queries.count - 16 * warp;
  await_previous_kernel();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < KEY_STEPS; i++) {
    const int query = (32 * i + lane_id()) / (2 * KEY_STEPS), column = (32 * i + lane_id()) % (2 * KEY_STEPS) * 8;
    const bool inside = query < count && column < KEY_DIM;
    (inside ? Elements<8>::load(query_of(heads, first_token + query, item.head) + column) : Elements<8>{}).store(staged[query] + column);
  }
  __syncwarp();

  Softmax softmax;
  uint32_t queries[PART / 16][4] = {};
  const int group_start = warp / 4 * 64;  // A warpgroup works or rests as one.
  const int group_end = group_start < item.queries.count ? item.queries.first_position + group_start + 64 : 0;
  for (int start = item.begin; start < item.end; start += KEYS) {
    if (start >= group_end) {
      for (int part = 0; part <= KEY_PARTS; part++) ring.begin_read(), ring.end_read();
      continue;
    }
    float scores[KEYS / 8][4] = {};
#pragma unroll
    for (int part = 0; part < KEY_PARTS; part++) {
      const int steps = least(PART / 16, KEY_STEPS - part * PART / 16);
      if (KEY_PARTS > 1 || start == item.begin)
#pragma unroll
        for (int step = 0; step < steps; step++) load_matrices(queries[step], staged[lane_id() % 16] + part * PART + 16 * step + lane_id() / 16 * 8);
      multiply<false>(scores, queries, steps, ring.begin_read());
      ring.end_read();
    }
    uint32_t weights[KEYS / 16][4];
    softmax.weigh(scores, heads, item.queries.first_position + 16 * warp - start, weights);
    multiply<true>(softmax.values, weights, KEYS / 16, ring.begin_read());
    ring.end_read();
  }

#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int query = lane_id() / 4 + 8 * half, first_column = item.value_part * PART + lane_id() % 4 * 2;
    const float scale = output_scale(heads, item.head, softmax.peak[half], warp_sum<1, 4>(softmax.total[half]));
    Element* out = args.out + (int64_t(first_token + query) * heads.query_heads + item.head) * VALUE_DIM + first_column;
#pragma unroll
    for (int tile = 0; tile < PART / 8; tile++)
      if (query < count && first_column + 8 * tile < VALUE_DIM)
        output_of<2>(heads, first_token + query, item.head, first_column + 8 * tile, softmax.values[tile] + 2 * half, scale).store(out + 8 * tile);
  }
}

KERNEL(prefill_attention, 32 * (WARPS + LOADERS), 1) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  PageRing ring(shared.ring);
  release_next_kernel();
  // The tiles were finished before this chain of overlapping kernels began, so they may be read at once.
  const int warp = warp_id();
  if (warp < WARPS) return each_item(args, [&](const Item& item) { attend(args, ring, item, warp, shared.queries[warp]); });
  each_item(args, [&](const Item& item) { stream_pages(args, ring, item, warp - WARPS); });
  ring.finish_filling();
  await_previous_kernel();  // Even with no item, or this kernel could end before that one.
}
