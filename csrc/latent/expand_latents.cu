// expand_latents: makes each head's keys and values for the contexts that plan_latent chose, for prefill_attention.
//
// Shapes:  weights [heads * (NOPE_DIM + OUTPUT_DIM), at least LATENT_DIM]; keys [heads, head_rows, ROPE_DIM + NOPE_DIM];
//          values [heads, head_rows, OUTPUT_DIM]. A tile's positions past its end become zeros.
// Launch:  one block an SM, with a run of *items*: one tile, times CHUNK rows of the weights. Each warp keeps 16 latents
//          in registers, which leaves none for a loading warp, so the first also fills the ring.
#include "attention/head.cuh"
#include "common/ring.cuh"
#include "latent/latent.cuh"

struct Args {
  TmaMatrix weights;
  LatentPages pages;
  LatentWork work;
  Element* keys;
  Element* values;
  int heads;
  int head_rows;
};

constexpr int WARPS = EXPANDED_TILE / 16, CHUNK = 128, HEAD_OUTPUTS = NOPE_DIM + OUTPUT_DIM, KEY_DIM = ROPE_DIM + NOPE_DIM;
constexpr int PARTS = ceil_div(LATENT_DIM, 128), PART_STEPS = 8;  // A stage has 128 columns of a chunk.
constexpr int TMA_TILE_BYTES = CHUNK * TMA_ROW_BYTES, STAGE_BYTES = 2 * TMA_TILE_BYTES, STAGES = least(6, (SHARED_BYTES - 256) / STAGE_BYTES);
constexpr int AHEAD = most(2, STAGES - 2);
using WeightRing = Ring<STAGES, STAGE_BYTES, WARPS>;

// N cached elements, or zeros for a negative row.
template <int DIM, int N> __device__ Elements<N> load_cached(const uint8_t* pool, int64_t row, int column) {
  Elements<N> values = {};
  if (row < 0 || column >= DIM) return values;
  const uint8_t* from = pool + (row * DIM + column) * CACHED_BYTES;
  if (!FP8_KV) return Elements<N>::load(from);
#pragma unroll
  for (int i = 0; i < N / 2; i++) values.pairs[i] = e4m3_pair(reinterpret_cast<const uint16_t*>(from)[i], 0, 1);
  return values;
}

__device__ void multiply(float (&sums)[CHUNK / 8][4], uint32_t (&a)[PART_STEPS][4], const uint8_t* stage) {
#if WGMMA
  pin(sums), pin(a);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < PART_STEPS; step++) wgmma<CHUNK>(sums, a[step], stage, step / 4 * TMA_TILE_BYTES + step % 4 * 32);
  wgmma_commit();
  wgmma_wait();
  pin(sums);
#else
#pragma unroll
  for (int i = 0; i < PART_STEPS * CHUNK / 16; i++) {
    const int step = i / (CHUNK / 16), tile = i % (CHUNK / 16) * 2;
    uint32_t b[4];
    load_matrices(b, stage + tma_tiles_offset<CHUNK>(8 * tile + lane_id() % 8 + lane_id() / 16 * 8, 2 * step + lane_id() / 8 % 2));
    mma(sums[tile], a[step], b[0], b[1]);
    mma(sums[tile + 1], a[step], b[2], b[3]);
  }
#endif
}

// Lane (g, t) has positions g and g + 8, from `place` on. The chunk with a head's first output also copies its rotary keys.
__device__ void store(const Args& args, const float (&sums)[CHUNK / 8][4], int chunk, int64_t place, const int (&rows)[2]) {
#pragma unroll
  for (int tile = 0; tile < CHUNK / 8; tile++) {
    const uint32_t output = chunk * CHUNK + 8 * tile, head = output / HEAD_OUTPUTS, column = output % HEAD_OUTPUTS;
    if (head >= args.heads) break;
    const int64_t row = int64_t(head) * args.head_rows + place;
    const int stride = column < NOPE_DIM ? KEY_DIM : OUTPUT_DIM;
    Element* to = (column < NOPE_DIM ? args.keys + ROPE_DIM : args.values - NOPE_DIM) + row * stride + column + lane_id() % 4 * 2;
    Elements<2>::from({sums[tile][0], sums[tile][1]}).store(to);
    Elements<2>::from({sums[tile][2], sums[tile][3]}).store(to + 8 * stride);
  }
  for (int64_t head = ceil_div(chunk * CHUNK, HEAD_OUTPUTS); head < args.heads && head * HEAD_OUTPUTS < (chunk + 1) * CHUNK; head++) {
    Elements<8> rotary[4];
    const auto column = [](int i) { return i / 2 * 32 + lane_id() % 4 * 8; };
#pragma unroll
    for (int i = 0; i < 4; i++) rotary[i] = load_cached<ROPE_DIM, 8>(args.pages.keys, rows[i % 2], column(i));
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (column(i) < ROPE_DIM) rotary[i].store(args.keys + (head * args.head_rows + place + i % 2 * 8) * KEY_DIM + column(i));
  }
}

KERNEL(expand_latents, 32 * WARPS, 1) {
  WeightRing ring(*reinterpret_cast<WeightRing::Storage*>(dynamic_shared())), filler = ring;
  release_next_kernel();
  const int warp = warp_id(), chunks = ceil_div(args.heads * HEAD_OUTPUTS, CHUNK);
  const int64_t items = args.work.counts[TILE_COUNT] * chunks;
  const int first = items * blockIdx.x / gridDim.x, end = items * (blockIdx.x + 1) / gridDim.x;
  const auto fill = [&](int stage) {
    if (warp > 0 || stage >= end * PARTS) return;
    filler.copy_tma_tiles<CHUNK, 2>(filler.begin_fill(STAGE_BYTES), args.weights, stage / PARTS % chunks * CHUNK, stage % PARTS * 128);
    filler.end_fill();
  };
  for (int i = 0; i < AHEAD; i++) fill(first * PARTS + i);
  await_previous_kernel();

  for (int item = first; item < end;) {
    const int index = item / chunks;
    const ExpandedTile tile = args.work.tiles[index];
    const int within = 16 * warp + lane_id() / 4, kv_index = tile.slot * args.pages.table_stride * PAGE_TOKENS + tile.begin + within;
    const int rows[2] = {tile.begin + within < tile.end ? int(pool_row(args.pages, kv_index)) : -1,
                         tile.begin + within + 8 < tile.end ? int(pool_row(args.pages, kv_index + 8)) : -1};
    uint32_t latents[PARTS][PART_STEPS][4];
#pragma unroll
    for (int i = 0; i < PARTS * PART_STEPS * 4; i++)
      latents[i / 4 / PART_STEPS][i / 4 % PART_STEPS][i % 4] =
          load_cached<LATENT_DIM, 2>(args.pages.latents, rows[i % 2], i / 2 * 8 + lane_id() % 4 * 2).pairs[0];
    for (; item < min(end, (index + 1) * chunks); item++) {
      float sums[CHUNK / 8][4] = {};
#pragma unroll
      for (int part = 0; part < PARTS; part++) {
        fill(item * PARTS + part + AHEAD);
        multiply(sums, latents[part], ring.begin_read());
        ring.end_read();
      }
      store(args, sums, item % chunks, index * EXPANDED_TILE + within, rows);
    }
  }
  if (warp == 0) filler.finish_filling();
}
