// accept_guesses: ends a round. Each row keeps its results up to the first wrong guess, and its slot advances so far.
//
// If the second guess at that place was right, its result is kept too, and its keys and values move into the pages.
// Launch:  one block for each row.
#include "sampling.cuh"

// One layer's keys, or its values.
struct PoolPart {
  int64_t address, heads, head_bytes, row_bytes;
};

struct Args {
  const Row* rows;
  const int* row_count;
  const Token* tokens;
  const PoolPart* parts;
  Result* results;
  int* history;
  int* lengths;
  int* guessed;
  int history_stride;
  int part_count;
};

KERNEL(accept_guesses, 1024, 1) {
  __shared__ int from, to;
  if (blockIdx.x >= *args.row_count) return;
  if (threadIdx.x == 0) {
    const Row row = args.rows[blockIdx.x];
    const Token* tokens = args.tokens + row.first_token;
    Result* results = args.results + row.first_logits;
    int* history = args.history + int64_t(row.slot) * args.history_stride + tokens[0].position;
    int right = 0;
    while (right < row.guesses && results[right].id == tokens[right + 1].id) right++;
    from = -1;
    if (const int second = row.guesses + 1 + right; second < row.count && results[right].id == tokens[second].id) {
      right++;
      history[right] = tokens[second].id, results[right] = results[second];
      from = tokens[second].kv_index, to = tokens[right].kv_index;
    }
    history[right + 1] = max(0, results[right].id);
    for (int i = right + 1; i <= row.guesses; i++) results[i].id = DROPPED;
    args.lengths[row.slot] = tokens[0].position + right + 1;
    *args.guessed = 0;
  }
  __syncthreads();
  if (from < 0) return;
  for (int index = threadIdx.x / 32; index < args.part_count; index += 32) {
    const PoolPart part = args.parts[index];
    const int pieces = part.row_bytes / 16;
    for (int i = lane_id(); i < part.heads * pieces; i += 32) {
      uint8_t* piece = reinterpret_cast<uint8_t*>(part.address) + i / pieces * part.head_bytes + i % pieces * 16;
      Elements<8>::load(piece + from * part.row_bytes).store(piece + to * part.row_bytes);
    }
  }
}
