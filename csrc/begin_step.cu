// begin_step: turns a step's rows into its tokens and its attention's work, and advances the slots' lengths.
//
// With `tiled`, a row of several tokens becomes query tiles. Every other token becomes splits, in one list for each
// kind of layer. They depend on its own position alone: at most max_splits, of at least min_split positions.
// The order within a list varies from run to run, which changes no result.
// Launch:  one block.
#include "step.cuh"

struct Kind {
  int window, max_splits, min_split;
};

struct Args {
  const Row* rows;
  const int* row_count;
  const Slot* slots;
  const int* history;
  const int* page_table;
  const Kind* kinds;
  int* lengths;
  Token* tokens;
  int* logit_tokens;
  QueryTile* tiles;
  Split* splits;  // [kinds, split_stride]
  int* counts;    // Of tiles, then of each kind's splits.
  int history_stride;
  int page_stride;
  int split_stride;
  int kind_count;
  int token_count;
  int logit_count;
  int tiled;
  int min_split_factor;
  int split_multiple;
};

constexpr int THREADS = 256;

__device__ void add_splits(const Args& args, const Token& token, int index, int kind, int* count_so_far) {
  const int end = token.position + 1, first = max(0, end - args.kinds[kind].window), begin = first - first % PAGE_TOKENS;
  const int even_share = ceil_div(end - begin, args.kinds[kind].max_splits * args.split_multiple) * args.split_multiple;
  const int length = max(args.kinds[kind].min_split * args.min_split_factor, even_share), count = ceil_div(end - begin, length);
  Split* splits = args.splits + kind * args.split_stride + atomicAdd(count_so_far, count);
  for (int i = 0; i < count; i++) splits[i] = {token, index, first, begin + i * length, min(end, begin + (i + 1) * length), i, count};
}

KERNEL(begin_step, THREADS, 1) {
  __shared__ int counts[THREADS];
  const int row_count = *args.row_count;
  counts[threadIdx.x] = 0;
  for (int i = threadIdx.x; i < args.logit_count; i += THREADS) args.logit_tokens[i] = -1;
  __syncthreads();

  for (int index = threadIdx.x; index < args.token_count; index += THREADS) {
    int low = 0;
    for (int high = row_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (args.rows[middle].first_token <= index ? low : high) = middle;
    }
    const Row row = args.rows[low];
    const int offset = index - row.first_token;
    if (row_count == 0 || offset >= row.count) {
      args.tokens[index] = {0, -1, 0, -1, 0, -1};
      continue;
    }
    const int64_t slot = row.slot;
    const int position = (row.start < 0 ? args.lengths[slot] : row.start) + offset;
    const int page = args.page_table[slot * args.page_stride + position / PAGE_TOKENS];
    const Token token = {args.history[slot * args.history_stride + position], row.slot, position,
                         page * PAGE_TOKENS + position % PAGE_TOKENS, args.slots[slot].angle_offset + position,
                         args.slots[slot].adapter, offset + 1 == row.count};
    args.tokens[index] = token;
    if (offset >= row.count - row.logits) args.logit_tokens[row.first_logits + offset - (row.count - row.logits)] = index;
    if (!args.tiled || row.count == 1)
      for (int kind = 0; kind < args.kind_count; kind++) add_splits(args, token, index, kind, counts + 1 + kind);
    else if (offset % QUERY_TILE == 0)
      args.tiles[atomicAdd(counts, 1)] = {row.slot, index, position, min(QUERY_TILE, row.count - offset)};
  }
  __syncthreads();

  if (threadIdx.x <= args.kind_count) args.counts[threadIdx.x] = counts[threadIdx.x];
  for (int i = threadIdx.x; i < row_count; i += THREADS) {
    const Row row = args.rows[i];
    args.lengths[row.slot] = (row.start < 0 ? args.lengths[row.slot] : row.start) + row.count;
  }
}
