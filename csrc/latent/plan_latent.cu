// plan_latent: after begin_step, says which segments are expanded and how the other tokens' contexts are split.
//
// A segment is expanded if it is long, has no adapter, and its context fits in what is left of `tile_room`. Its row of
// `expanded_table` then has its pages there, and otherwise begins with -1.
// Without `shares`, a token's splits depend on its position alone. Their length grows as its root, which keeps a lone
// stream's SMs busy and a batch's partial results few. With them, the step's work is cut into about so many.
// Launch:  one block. The order within a list varies from run to run, which changes no result.
#include "latent/latent.cuh"

struct Args {
  LatentWork work;
  const Segment* segments;
  const int* segment_count;
  const Token* tokens;
  int* expanded_table;
  int table_stride;
  int token_count;
  int tile_room;
  int shares;
};

constexpr int THREADS = 256;

__device__ int plan_tiles(const Args& args) {
  constexpr int TILE_PAGES = EXPANDED_TILE / PAGE_TOKENS;
  int used = 0;
  for (int i = threadIdx.x; i < *args.segment_count; i += THREADS) args.expanded_table[int64_t(args.segments[i].slot) * args.table_stride] = -1;
  __syncthreads();
  for (int i = 0; i < *args.segment_count; i++) {
    const Segment segment = args.segments[i];
    if (segment.count < MIN_EXPANDED_TOKENS) continue;
    const Token last = args.tokens[segment.first_token + segment.count - 1];
    const int end = last.position + 1, tiles = ceil_div(end, EXPANDED_TILE);
    if (last.adapter >= 0 || used + tiles > args.tile_room) continue;
    for (int page = threadIdx.x; page * PAGE_TOKENS < end; page += THREADS)
      args.expanded_table[int64_t(segment.slot) * args.table_stride + page] = used * TILE_PAGES + page;
    for (int tile = threadIdx.x; tile < tiles; tile += THREADS) args.work.tiles[used + tile] = {segment.slot, tile * EXPANDED_TILE, end};
    used += tiles;
  }
  return used;
}

__device__ bool is_absorbed(const Args& args, const Token& token) {
  return token.slot >= 0 && (!args.tile_room || args.expanded_table[int64_t(token.slot) * args.table_stride] < 0);
}

KERNEL(plan_latent, THREADS, 1) {
  __shared__ int counts[3];
  const int tiles = args.tile_room ? plan_tiles(args) : 0;
  if (threadIdx.x < 3) counts[threadIdx.x] = threadIdx.x == TILE_COUNT ? tiles : 0;
  __syncthreads();
  float positions = 0;
  for (int index = threadIdx.x; args.shares && index < args.token_count; index += THREADS)
    positions += is_absorbed(args, args.tokens[index]) ? args.tokens[index].position + 1 : 0;
  const int share = args.shares ? max(8 * PAGE_TOKENS, int(block_sum(positions) / args.shares) + 1) : 0;

  for (int index = threadIdx.x; index < args.token_count; index += THREADS) {
    const Token token = args.tokens[index];
    if (!is_absorbed(args, token)) continue;
    const int end = token.position + 1, wanted = share ? share : max(2 * PAGE_TOKENS, int(3 * sqrtf(end)));
    const int length = ceil_div(end, min(ceil_div(end, wanted), LATENT_MAX_SPLITS) * PAGE_TOKENS) * PAGE_TOKENS, count = ceil_div(end, length);
    const int row = atomicAdd(counts + ABSORBED_COUNT, 1), first = atomicAdd(counts + SPLIT_COUNT, count);
    args.work.absorbed[row] = {index, token.angle_row, first, count};
    for (int i = 0; i < count; i++)
      args.work.splits[first + i] = {row, token.slot, i * length, min(end, (i + 1) * length), token.is_alternate && i + 1 == count ? token.kv_index : -1};
  }
  __syncthreads();
  if (threadIdx.x < 3) args.work.counts[threadIdx.x] = counts[threadIdx.x];
}
