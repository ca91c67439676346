// begin_step: turns a step's rows into its tokens and its attention's work, and in a plain step advances the slots.
//
// With `tiled`, a row of several tokens becomes query tiles. Every other token becomes splits, in one list for each
// kind of layer. They depend on its own position alone: at most max_splits, of at least min_split positions.
// The order within a list varies from run to run, which changes no result.
// Launch:  one block.
#include "common/step.cuh"

struct Kind {
  int window, max_splits, min_split;
};

struct Args {
  const Segment* rows;
  const int* segment_count;
  const Slot* slots;
  const int* history;
  const int* page_table;
  const Kind* kinds;
  const int* alternates;
  const float* gaps;
  const int* spare_rows;
  int* drafted;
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
  int purpose;
  int guess_tokens;  // Of each row, when guessing.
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

// The row that has this token. To guess, each row gives just its latest tokens, until it has all its guesses.
__device__ Segment row_of(const Args& args, int index, int segment_count, int drafted) {
  int low = args.purpose == DRAFT ? index / args.guess_tokens : 0;
  if (low >= segment_count) return {};
  for (int high = segment_count; args.purpose != DRAFT && high - low > 1;) {
    const int middle = (low + high) / 2;
    (args.rows[middle].first_token <= index ? low : high) = middle;
  }
  Segment row = args.rows[low];
  if (row.start < 0) row.start = args.lengths[row.slot];
  if (args.purpose == VERIFY && drafted > 0) {  // A draft may have stopped early, which leaves room for second guesses.
    row.guesses = min(row.guesses, drafted);
    row.count = row.logits = min(row.count, 1 + 2 * row.guesses);
  }
  if (args.purpose != DRAFT) return row;
  const int count = args.guess_tokens;
  return {row.slot, row.start + drafted + 1 - count, drafted < row.guesses ? count : 0, 1, low * count, (low + 1) * count - 1};
}

// The position of the guess whose gap has this rank in its row, from the smallest.
__device__ int least_sure(const Args& args, const Segment& row, int rank) {
  const auto gap = [&](int guess) { return args.gaps[row.slot * ALTERNATES + (row.start + guess) % ALTERNATES]; };
  int guess = 1;
  for (; guess < row.guesses; guess++) {
    int before = 0;
    for (int other = 1; other <= row.guesses; other++) before += other < guess ? gap(other) <= gap(guess) : gap(other) < gap(guess);
    if (before == rank) break;
  }
  return row.start + guess;
}

KERNEL(begin_step, THREADS, 1) {
  __shared__ int counts[THREADS];
  const int segment_count = *args.segment_count, drafted = *args.drafted;
  counts[threadIdx.x] = 0;
  for (int i = threadIdx.x; i < args.logit_count; i += THREADS) args.logit_tokens[i] = -1;
  __syncthreads();

  for (int index = threadIdx.x; index < args.token_count; index += THREADS) {
    const Segment row = row_of(args, index, segment_count, drafted);
    const int offset = index - row.first_token;
    if (offset >= row.count) {
      args.tokens[index] = {0, -1, 0, -1, 0, -1};
      continue;
    }
    const int64_t slot = row.slot;
    const bool is_alternate = args.purpose == VERIFY && offset > row.guesses;
    const int position = is_alternate ? least_sure(args, row, offset - row.guesses - 1) : row.start + offset;
    const int page = args.page_table[slot * args.page_stride + position / PAGE_TOKENS];
    const int id = is_alternate ? args.alternates[slot * ALTERNATES + position % ALTERNATES] : args.history[slot * args.history_stride + position];
    const Token token = {id, row.slot, position, is_alternate ? *args.spare_rows + index : page * PAGE_TOKENS + position % PAGE_TOKENS,
                         args.slots[slot].angle_offset + position, args.slots[slot].adapter, args.tiled && offset + 1 == row.count, is_alternate};
    args.tokens[index] = token;
    if (offset >= row.count - row.logits) args.logit_tokens[row.first_logits + offset - (row.count - row.logits)] = index;
    if (!args.tiled || row.count == 1)
      for (int kind = 0; kind < args.kind_count; kind++) add_splits(args, token, index, kind, counts + 1 + kind);
    else if (offset % QUERY_TILE == 0)
      args.tiles[atomicAdd(counts, 1)] = {row.slot, index, position, min(QUERY_TILE, row.count - offset)};
  }
  __syncthreads();

  if (threadIdx.x <= args.kind_count) args.counts[threadIdx.x] = counts[threadIdx.x];
  if (threadIdx.x == 0 && args.purpose == DRAFT) *args.drafted = drafted + 1;
  for (int i = threadIdx.x; args.purpose == PLAIN && i < segment_count; i += THREADS) {
    const Segment row = args.rows[i];
    args.lengths[row.slot] = (row.start < 0 ? args.lengths[row.slot] : row.start) + row.count;
  }
}
