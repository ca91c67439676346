// accept_drafts: ends a round. Each row keeps its results up to the first wrong guess, and its slot advances so far.
//
// If the second guess at that place was right, its result is kept too, and its keys and values move into the pages.
// Results past the kept ones are marked, so that the host can tell how many guesses were made and how many were right.
// Launch:  one block for each row.
#include "speculation/rejection.cuh"
#include "sampling/sampling.cuh"

// One layer's keys, or its values.
struct PoolPart {
  int64_t address, heads, head_bytes, row_bytes;
};

struct Args {
  Doubts doubts;
  const Segment* rows;
  const int* segment_count;
  const Token* tokens;
  const PoolPart* parts;
  Result* results;
  int* history;
  int* lengths;
  int* drafted;
  int history_stride;
  int part_count;
};

KERNEL(accept_drafts, 1024, 1) {
  __shared__ int from, to;
  if (blockIdx.x >= *args.segment_count) return;
  if (threadIdx.x == 0) {
    const Segment row = args.rows[blockIdx.x];
    const Token* tokens = args.tokens + row.first_token;
    Result* results = args.results + row.first_logits;
    int* history = args.history + int64_t(row.slot) * args.history_stride + tokens[0].position;
    int made = 0, right = 0;
    while (made < row.guesses && !tokens[made + 1].is_alternate) made++;  // A row that stopped early has a second guess.
    while (right < made && results[right].id == tokens[right + 1].id) right++;
    if (*args.doubts.floor > 0) calibrate(args.doubts, row.slot, tokens[0].position + 1, made, right);
    from = -1;
    for (int second = made + 1; second < row.count && tokens[second].is_alternate && from < 0; second++) {
      if (tokens[second].position != tokens[right].position + 1 || tokens[second].id != results[right].id) continue;
      right++;
      history[right] = tokens[second].id, results[right] = results[second];
      from = tokens[second].kv_index, to = tokens[right].kv_index;
    }
    history[right + 1] = max(0, results[right].id);
    for (int i = right + 1; i <= row.guesses; i++) results[i].id = i <= made ? REJECTED : NOT_DRAFTED;
    args.lengths[row.slot] = tokens[0].position + right + 1;
    *args.drafted = 0;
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
