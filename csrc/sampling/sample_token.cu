// sample_token: draws each row's token, appends it to the slot, and reports its logprobs. Nothing is sorted.
//
// Top-k, top-p and min-p each keep the logits above some floor, so the draw is the best score above that floor.
// Top-p's floor is never found: a candidate is accepted if the weight above it is under top_p, and otherwise the
// next candidate is the best one above it. Passes skip every vocabulary chunk whose peak is under their floor.
// Launch:  one block for each row, and in it a thread for each vocabulary chunk.
// Order:   float sums run in a fixed order; the only atomics count integers.
#include "sampling/search.cuh"

struct Args {
  Logits logits;
  Draws draws;
  const VocabChunk* chunks;
};

__device__ int draw_token(const Search& search, const VocabChunk& chunk, const Slot& sampling, const Draw& draw) {
  int id = best_of_block(chunk.best).id;
  if (!is_filtered(sampling)) return id;

  const bool top_k = sampling.top_k > 0;
  const float peak = best_of_block({chunk.peak}).score, top_k_floor = top_k ? search.kth_highest(sampling.top_k) : -INFINITE;
  const float floor = fmaxf(top_k_floor, min_p_floor(sampling, peak));
  if (search[id] < floor) id = search.best_from(floor, draw);
  if (sampling.top_p >= 1) return id;

  const float total = top_k ? search.weight_from(top_k_floor, draw, peak) : block_sum(chunk.total * draw.weight(chunk.peak, peak));
  while (search[id] < peak) {
    const float just_above = nextafterf(search[id], INFINITE);
    if (search.weight_from(just_above, draw, peak) < sampling.top_p * total) break;
    id = search.best_from(just_above, draw);
  }
  return id;
}

KERNEL(sample_token, THREADS, 1) {
  __shared__ float peaks[THREADS], listed_peaks[THREADS];
  const Logits& logits = args.logits;
  const int token_index = token_of_row(logits, blockIdx.x);
  if (token_index < 0) return await_previous_kernel();
  const Token token = logits.tokens[token_index];
  const Slot sampling = logits.slots[token.slot];
  await_previous_kernel();
  const VocabChunk chunk = chunk_of_thread(logits, args.chunks);
  const Search search = search_of(logits, is_adjusted(logits, sampling), peaks, chunk.peak);
  const Search raw = search_of(logits, false, listed_peaks, chunk.listed_peak);
  const float log_total = log_total_of(chunk);
  // Logits so large that a score overflows count as not finite too.
  const bool finite = fabsf(log_total) < INFINITE && fabsf(best_of_block(chunk.best).score) < INFINITE;
  const Draw draw(sampling, token.position);
  const int id = sampling.score ? next_token(logits, token) : finite ? draw_token(search, chunk, sampling, draw) : 0;
  if (args.draws.purpose == DRAFT) {
    const Candidate none = {0, 0}, alternate = finite ? runner_up(search, chunk, draw, id) : none;
    if (threadIdx.x == 0) put_draft(args.draws, logits, token, finite ? scored(search, draw, id) : none, alternate);
    return;
  }
  if (finite && sampling.top_logprobs > 0) list_likeliest(raw, sampling.top_logprobs, log_total, args.draws.results[blockIdx.x].top);
  if (threadIdx.x == 0) put_draw(args.draws, logits, token, id, raw[id] - log_total, finite);
}
