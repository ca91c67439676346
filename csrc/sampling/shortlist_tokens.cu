// shortlist_tokens: lists what the other ranks need to know of one rank's logits; see shortlist.cuh.
//
// Shapes:  shortlists [rows].
// Launch:  one block for each row, and in it a thread for each vocabulary chunk.
#include "sampling/search.cuh"
#include "sampling/shortlist.cuh"

struct Args {
  Logits logits;
  const VocabChunk* chunks;
  Shortlist* shortlists;
  int purpose;
};

__device__ void list_top_k(const Search& search, int k, float kth, float* values) {
  __shared__ int listed;
  if (threadIdx.x == 0) listed = 0;
  if (threadIdx.x < k) values[threadIdx.x] = kth;
  __syncthreads();
  search.each_from(nextafterf(kth, INFINITE), [&](float value, int) { values[atomicAdd(&listed, 1)] = value; });
}

// What this rank's logits alone rule out is left off. Returns the count.
__device__ int list_finalists(const Search& search, const Search& raw, const Slot& sampling, const Draw& draw, int id, float peak,
                              Shortlist& list) {
  if (is_filtered(sampling)) {
    const float kth = sampling.top_k > 0 ? search.kth_highest(sampling.top_k) : -INFINITE;
    if (lists_top_k(sampling)) list_top_k(search, sampling.top_k, kth, list.top_k);
    if (const float floor = fmaxf(kth, min_p_floor(sampling, peak)); search[id] < floor) id = search.best_from(floor, draw);
  }
  for (int count = 1;; count = min(count + 1, FINALISTS)) {  // The last is the peak, which every filter keeps.
    if (threadIdx.x == 0) list.finalists[count - 1] = {scored(search, draw, id), search[id], raw[id]};
    if (!is_filtered(sampling) || search[id] >= peak) return count;
    id = search.best_from(nextafterf(search[id], INFINITE), draw);
  }
}

KERNEL(shortlist_tokens, THREADS, 1) {
  __shared__ float peaks[THREADS], listed_peaks[THREADS];
  const Logits& logits = args.logits;
  await_previous_kernel();
  const int token_index = token_of_row(logits, blockIdx.x);
  if (token_index < 0) return;
  const Token token = logits.tokens[token_index];
  const Slot sampling = logits.slots[token.slot];
  const VocabChunk chunk = chunk_of_thread(logits, args.chunks);
  const Search search = search_of(logits, is_adjusted(logits, sampling), peaks, chunk.peak);
  const Search raw = search_of(logits, false, listed_peaks, chunk.listed_peak);
  const float log_total = log_total_of(chunk), peak = best_of_block({chunk.peak}).score;
  const Candidate best = best_of_block(chunk.best);
  const Draw draw(sampling, token.position);
  Shortlist& list = args.shortlists[blockIdx.x];

  int count = 0;
  Candidate second;
  if (sampling.score) {
    const int id = next_token(logits, token);
    count = uint32_t(id - logits.first_id) < logits.vocab_size;
    if (count && threadIdx.x == 0) list.finalists[0] = {{0, id}, 0, raw[id]};
  } else if (fabsf(log_total) < INFINITE && fabsf(best.score) < INFINITE) {
    count = list_finalists(search, raw, sampling, draw, best.id, peak, list);
    if (args.purpose == DRAFT) second = runner_up(search, chunk, draw, best.id);
  } else if (threadIdx.x < LISTED_TOP_K) {
    list.top_k[threadIdx.x] = -INFINITE;
  }
  if (sampling.top_logprobs > 0 && args.purpose != DRAFT) list_likeliest(raw, sampling.top_logprobs, 0, list.likeliest);
  if (threadIdx.x > 0) return;
  list.input_id = token.id, list.count = count, list.log_total = log_total, list.peak = peak;
  list.best = best, list.second = second;
}
