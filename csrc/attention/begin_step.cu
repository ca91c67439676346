// begin_step: turns a step's segments into its tokens and its attention's work, and in a plain step advances the slots.
//
// With `prefill`, a segment of several tokens becomes query tiles. Every other token becomes splits, in one list for
// each rule. They depend on its own position alone: at most max_splits, of at least min_split positions.
// The order within a list varies from run to run, which changes no result.
// Launch:  one block.
#include "common/step.cuh"

struct SplitRule {
  int window, max_splits, min_split;
};

struct Args {
  const Segment* segments;
  const int* segment_count;
  const Slot* slots;
  const int* history;
  const SplitRule* rules;
  const int* alternates;
  const float* gaps;
  const int* spare_rows;
  int* drafted;
  int* lengths;
  Token* tokens;
  int* logit_tokens;
  QueryTile* tiles;
  Split* splits;  // [rules, split_stride]
  int* counts;    // Of tiles, then of each rule's splits.
  int history_stride;
  int page_stride;
  int split_stride;
  int rule_count;
  int token_count;
  int logit_count;
  int prefill;
  int purpose;
  int draft_inputs;  // How many tokens each segment gives when drafting.
  int lag;           // 1 where a draft head's token stands before its position. The sampler then gets a copy, past the step's tokens.
  int mask_id;       // Unless negative, it replaces draft tokens. All see their whole segment, and the sampler gets the one before.
  int min_split_factor;
  int split_multiple;
};

constexpr int THREADS = 256;

__device__ void add_splits(const Args& args, const Token& token, int index, int end, int rule, int* count_so_far) {
  const int first = max(0, end - args.rules[rule].window), begin = first - first % PAGE_TOKENS;
  const int even_share = ceil_div(end - begin, args.rules[rule].max_splits * args.split_multiple) * args.split_multiple;
  const int length = max(args.rules[rule].min_split * args.min_split_factor, even_share), count = ceil_div(end - begin, length);
  Split* splits = args.splits + rule * args.split_stride + atomicAdd(count_so_far, count);
  for (int i = 0; i < count; i++) splits[i] = {token, index, first, begin + i * length, min(end, begin + (i + 1) * length), i, count};
}

// The segment that has this token. To draft, each gives just its latest tokens, until it has all its draft tokens.
__device__ Segment segment_of(const Args& args, int index, int segment_count, int drafted) {
  int low = args.purpose == DRAFT ? index / args.draft_inputs : 0;
  if (low >= segment_count) return {};
  for (int high = segment_count; args.purpose != DRAFT && high - low > 1;) {
    const int middle = (low + high) / 2;
    (args.segments[middle].first_token <= index ? low : high) = middle;
  }
  Segment segment = args.segments[low];
  if (segment.start < 0) segment.start += args.lengths[segment.slot] + 1;
  if (args.purpose == VERIFY && drafted > 0) {  // A draft may have stopped early, which leaves room for alternates.
    segment.drafts = min(segment.drafts, drafted);
    segment.count = segment.logits = min(segment.count, 1 + (*args.spare_rows < 0 ? 1 : 2) * segment.drafts);
  }
  if (args.purpose != DRAFT) return segment;
  const int count = args.draft_inputs;
  return {segment.slot, segment.start + drafted + 1 - count, drafted < segment.drafts ? count : 0, 1, low * count, (low + 1) * count - 1};
}

// The position of the draft token whose gap has this rank in its segment, from the smallest.
__device__ int least_sure(const Args& args, const Segment& segment, int rank) {
  const auto gap = [&](int draft) { return args.gaps[segment.slot * ALTERNATES + (segment.start + draft) % ALTERNATES]; };
  int draft = 1;
  for (; draft < segment.drafts; draft++) {
    int before = 0;
    for (int other = 1; other <= segment.drafts; other++) before += other < draft ? gap(other) <= gap(draft) : gap(other) < gap(draft);
    if (before == rank) break;
  }
  return segment.start + draft;
}

KERNEL(begin_step, THREADS, 1) {
  __shared__ int counts[THREADS];
  const int segment_count = *args.segment_count, drafted = *args.drafted;
  counts[threadIdx.x] = 0;
  for (int i = threadIdx.x; i < args.logit_count; i += THREADS) args.logit_tokens[i] = -1;
  __syncthreads();

  for (int index = threadIdx.x; index < args.token_count; index += THREADS) {
    const Segment segment = segment_of(args, index, segment_count, drafted);
    const int offset = index - segment.first_token;
    if (offset >= segment.count) {
      args.tokens[index] = {0, -1, 0, -1, 0, -1};
      continue;
    }
    const int64_t slot = segment.slot;
    const bool is_alternate = args.purpose == VERIFY && offset > segment.drafts;
    const int position = is_alternate ? least_sure(args, segment, offset - segment.drafts - 1) : segment.start + offset - args.lag;
    const bool masks = args.mask_id >= 0;
    const int id = masks && offset > 0 ? args.mask_id : is_alternate ? args.alternates[slot * ALTERNATES + position % ALTERNATES] : args.history[slot * args.history_stride + position + args.lag];
    const Token token = {id, segment.slot, position, is_alternate ? *args.spare_rows + index : segment.slot * args.page_stride * PAGE_TOKENS + position,
                         args.slots[slot].angle_offset + position, args.slots[slot].adapter, args.prefill && offset + 1 == segment.count, is_alternate};
    args.tokens[index] = token;
    const int sampled = masks ? (offset > 0 ? index - 1 : -1) : index + args.lag * args.token_count;
    if (args.lag) args.tokens[sampled] = token, args.tokens[sampled].position = position + args.lag;
    if (offset >= segment.count - segment.logits) args.logit_tokens[segment.first_logits + offset - (segment.count - segment.logits)] = sampled;
    const int end = masks ? segment.start + segment.count : position + 1;
    if (!args.prefill || segment.count == 1)
      for (int rule = 0; rule < args.rule_count; rule++) add_splits(args, token, index, end, rule, counts + 1 + rule);
    else if (offset % QUERY_TILE == 0)
      args.tiles[atomicAdd(counts, 1)] = {segment.slot, index, position, min(QUERY_TILE, segment.count - offset)};
  }
  __syncthreads();

  if (threadIdx.x <= args.rule_count) args.counts[threadIdx.x] = counts[threadIdx.x];
  if (threadIdx.x == 0 && args.purpose == DRAFT) *args.drafted = drafted + 1;
  for (int i = threadIdx.x; args.purpose == PLAIN && i < segment_count; i += THREADS) {
    const Segment segment = args.segments[i];
    args.lengths[segment.slot] = (segment.start < 0 ? args.lengths[segment.slot] : segment.start) + segment.count;
  }
}
