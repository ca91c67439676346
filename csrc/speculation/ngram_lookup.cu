// ngram_lookup: drafts each segment's next tokens as those after the longest, latest earlier match of its last ones.
//
// Launch:  one block for each segment.
#include "common/step.cuh"

struct Args {
  const Segment* segments;
  const int* segment_count;
  const int* lengths;
  int* history;
  int history_stride;
};

constexpr int THREADS = 1024, POSITION_BITS = 26;

KERNEL(ngram_lookup, THREADS, 1) {
  __shared__ int best;
  if (blockIdx.x >= *args.segment_count) return;
  const Segment segment = args.segments[blockIdx.x];
  int* history = args.history + int64_t(segment.slot) * args.history_stride;
  const int last = args.lengths[segment.slot];
  if (threadIdx.x == 0) best = last - 1;
  __syncthreads();
  for (int end = threadIdx.x; end < last; end += THREADS) {
    int matched = 0;
    while (matched < min(LONGEST_MATCH, end + 1) && history[end - matched] == history[last - matched]) matched++;
    if (matched) atomicMax(&best, matched << POSITION_BITS | end);
  }
  __syncthreads();
  // One by one, since a match that overlaps the end goes on into the draft tokens.
  if (threadIdx.x == 0)
    for (int i = 1; i <= segment.drafts; i++) history[last + i] = history[best % (1 << POSITION_BITS) + i];
}
