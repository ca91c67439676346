// accept_drafts: ends a verify step. Each segment keeps its results up to the first wrong draft token, and its slot
// advances so far.
//
// If the alternate at that place was right, its result is kept too, and its keys and values move into the pages.
// Results past the kept ones are marked, so that the host can tell how many draft tokens were made and accepted.
// Launch:  one block for each segment.
#include "speculation/rejection.cuh"
#include "sampling/sampling.cuh"

// One layer's keys, or its values.
struct PoolPart {
  int64_t address, table, heads, head_bytes, page_bytes, row_bytes;
};

struct Args {
  RejectionModel rejection;
  const Segment* segments;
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
    const Segment segment = args.segments[blockIdx.x];
    const Token* tokens = args.tokens + segment.first_token;
    Result* results = args.results + segment.first_logits;
    int* history = args.history + int64_t(segment.slot) * args.history_stride + tokens[0].position;
    int made = 0, accepted = 0;
    // If drafting stopped early, alternates or padding have the rest of the room.
    while (made < segment.drafts && !tokens[made + 1].is_alternate && tokens[made + 1].slot >= 0) made++;
    while (accepted < made && results[accepted].id == tokens[accepted + 1].id) accepted++;
    if (*args.rejection.floor > 0) calibrate(args.rejection, segment.slot, tokens[0].position + 1, made, accepted);
    from = -1;
    for (int alternate = made + 1; alternate < segment.count && tokens[alternate].is_alternate && from < 0; alternate++) {
      if (tokens[alternate].position != tokens[accepted].position + 1 || tokens[alternate].id != results[accepted].id) continue;
      accepted++;
      history[accepted] = tokens[alternate].id, results[accepted] = results[alternate];
      from = tokens[alternate].kv_index, to = tokens[accepted].kv_index;
    }
    history[accepted + 1] = max(0, results[accepted].id);
    for (int i = accepted + 1; i <= segment.drafts; i++) results[i].id = i <= made ? REJECTED : NOT_DRAFTED;
    args.lengths[segment.slot] = tokens[0].position + accepted + 1;
    *args.drafted = 0;
  }
  __syncthreads();
  if (from < 0) return;
  for (int index = threadIdx.x / 32; index < args.part_count; index += 32) {
    const PoolPart part = args.parts[index];
    const int vec8s = part.row_bytes / 16;
    const auto offset = [&](int kv_index) {
      return reinterpret_cast<const int*>(part.table)[kv_index / PAGE_TOKENS] * part.page_bytes + kv_index % PAGE_TOKENS * part.row_bytes;
    };
    for (int i = lane_id(); i < part.heads * vec8s; i += 32) {
      uint8_t* vec8 = reinterpret_cast<uint8_t*>(part.address) + i / vec8s * part.head_bytes + i % vec8s * 16;
      Elements<8>::load(vec8 + offset(from)).store(vec8 + offset(to));
    }
  }
}
