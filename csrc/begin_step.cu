// begin_step: turns a step's rows into its tokens and attention splits, and advances the slots' lengths.
//
// A token's splits depend on its own position alone: at most max_splits, of at least min_split positions.
// Their order in the list varies from run to run, which changes no result.
// Launch:  one block.
#include "step.cuh"

struct Args {
  const Row* rows;
  const int* row_count;
  const int* history;
  const int* page_table;
  int* lengths;
  Token* tokens;
  int* logit_tokens;
  Split* splits;
  int* split_count;
  int history_stride;
  int page_stride;
  int token_count;
  int logit_count;
  int paged_tokens;
  int min_split;
  int max_splits;
  int split_multiple;
};

constexpr int THREADS = 256;

KERNEL(begin_step, THREADS, 1) {
  __shared__ int split_count;
  const int row_count = *args.row_count;
  if (threadIdx.x == 0) split_count = 0;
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
      args.tokens[index] = {0, -1, 0, -1};
      continue;
    }
    const int64_t slot = row.slot;
    const int position = (row.start < 0 ? args.lengths[slot] : row.start) + offset;
    const int page = args.page_table[slot * args.page_stride + position / PAGE_TOKENS];
    const Token token = {args.history[slot * args.history_stride + position], row.slot, position,
                         page * PAGE_TOKENS + position % PAGE_TOKENS};
    args.tokens[index] = token;
    if (offset >= row.count - row.logits) args.logit_tokens[row.first_logits + offset - (row.count - row.logits)] = index;
    if (index >= args.paged_tokens) continue;

    const int context = position + 1;
    const int length = max(args.min_split, ceil_div(context, args.max_splits * args.split_multiple) * args.split_multiple);
    const int count = ceil_div(context, length), first = atomicAdd(&split_count, count);
    for (int i = 0; i < count; i++)
      args.splits[first + i] = {token, index, i * length, min(context, (i + 1) * length), uint16_t(i), uint16_t(count)};
  }
  __syncthreads();

  if (threadIdx.x == 0) *args.split_count = split_count;
  for (int i = threadIdx.x; i < row_count; i += THREADS) {
    const Row row = args.rows[i];
    args.lengths[row.slot] = (row.start < 0 ? args.lengths[row.slot] : row.start) + row.count;
  }
}
