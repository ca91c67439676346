// tally_finalists: counts and weighs one rank's logits above each finalist of all ranks; see shortlist.cuh.
//
// Shapes:  tallies [rows], written only for rows that have a filter.
// Launch:  one block for each row, and in it a thread for each vocabulary chunk.
// Order:   sums run in a fixed order.
#include "sampling/search.cuh"
#include "sampling/shortlist.cuh"

struct Args {
  Logits logits;
  Gathered gathered;
  const VocabChunk* chunks;
  Tally* tallies;
};

KERNEL(tally_finalists, THREADS, 1) {
  __shared__ float peaks[THREADS];
  const Logits& logits = args.logits;
  const Shortlists lists = {args.gathered};
  const int token_index = token_of_row(logits, blockIdx.x);
  if (token_index < 0) return;
  const Token token = logits.tokens[token_index];
  const Slot sampling = logits.slots[token.slot];
  if (sampling.score || !is_filtered(sampling)) return;
  const Search search = search_of(logits, is_adjusted(logits, sampling), peaks, chunk_of_thread(logits, args.chunks).peak);
  __syncthreads();
  const Draw draw(sampling, token.position);
  const float peak = lists.peak();
  Tally& tally = args.tallies[blockIdx.x];

  const int k = lists_top_k(sampling) ? sampling.top_k : 0;
  const float kth = k ? kth_highest_of(lists.ranks * k, k, [&](int i) { return lists[i / k].top_k[i % k]; }) : -INFINITE;
  const float total = sampling.top_p < 1 ? search.weight_from(kth, draw, peak) : 0;
  if (threadIdx.x == 0) tally.total = total;
  float logit = -INFINITE;
  for (int i = 0; i < FINALISTS && (logit = lists.best_above(logit).logit) < peak; i++) {
    float weight = 0, count = 0;
    search.each_from(nextafterf(logit, INFINITE), [&](float value, int) { weight += draw.weight(value, peak), count++; });
    weight = block_sum(weight), count = block_sum(count);
    if (threadIdx.x == 0) tally.above[i] = {weight, count};
  }
}
