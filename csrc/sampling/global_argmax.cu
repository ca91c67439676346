// global_argmax: does as sample_token, from every rank's shortlists and tallies; see shortlist.cuh.
//
// Shapes:  tallies [ranks, rows].
// Launch:  one warp for each row.
// Order:   ranks ascend, so every rank draws the same token.
#include "sampling/shortlist.cuh"

struct Args {
  Logits logits;
  Draws draws;
  Gathered gathered;
  const Tally* tallies;
};

__device__ bool filters_keep(const Args& args, const Slot& sampling, int finalist) {
  float total = 0, weight = 0, count = 0;
  for (int rank = 0; rank < args.gathered.ranks; rank++) {
    const Tally& tally = args.tallies[rank * gridDim.x + blockIdx.x];
    total += tally.total, weight += tally.above[finalist].weight, count += tally.above[finalist].count;
  }
  return (sampling.top_k == 0 || count < sampling.top_k) && (sampling.top_p >= 1 || weight < sampling.top_p * total);
}

__device__ Finalist winner_of(const Args& args, const Slot& sampling) {
  const Shortlists lists = {args.gathered};
  const float peak = lists.peak();
  Finalist best = lists.best_above(-INFINITE);
  if (sampling.score || !is_filtered(sampling)) return best;
  for (int i = 0; best.logit < peak; i++) {
    if (i < FINALISTS && best.logit >= min_p_floor(sampling, peak) && filters_keep(args, sampling, i)) break;
    best = lists.best_above(best.logit);
  }
  return best;
}

__device__ void merge_likeliest(const Shortlists& lists, int count, float log_total, Candidate* top) {
  Candidate previous = {INFINITE, -1};
  for (int i = 0; i < count; i++) {
    Candidate best;
    for (int rank = 0; rank < lists.ranks && lane_id() < count; rank++)
      if (const Candidate each = lists[rank].likeliest[lane_id()]; previous.beats(each)) best.consider(each);
    previous = best.best_of_warp();
    if (lane_id() == 0) top[i] = {previous.score - log_total, previous.id};
  }
}

KERNEL(global_argmax, 32, 1) {
  const Logits& logits = args.logits;
  const Shortlists lists = {args.gathered};
  const int token_index = token_of_row(logits, blockIdx.x);
  if (token_index < 0) return;
  const Token token = logits.tokens[token_index];
  const Slot sampling = logits.slots[token.slot];

  Candidate best;
  float highest = -INFINITE, total = 0;
  for (int rank = 0; rank < lists.ranks; rank++) {
    if (lists[rank].input_id != token.id) args.draws.results->diverged = 1;
    best.consider(lists[rank].best), highest = fmaxf(highest, lists[rank].log_total);
  }
  for (int rank = 0; rank < lists.ranks; rank++) total += __expf(lists[rank].log_total - highest);
  const float log_total = highest + logf(total);
  const bool finite = fabsf(log_total) < INFINITE && fabsf(best.score) < INFINITE;
  const Finalist winner = finite ? winner_of(args, sampling) : Finalist{{0, 0}};

  if (args.draws.purpose == DRAFT) {
    Candidate alternate = finite ? Candidate{} : winner.candidate;
    for (int rank = 0; rank < lists.ranks && finite; rank++)
      alternate.consider(lists[rank].best.id == winner.candidate.id ? lists[rank].second : lists[rank].best);
    if (lane_id() == 0) put_draft(args.draws, logits, token, winner.candidate, alternate);
    return;
  }
  if (finite) merge_likeliest(lists, sampling.top_logprobs, log_total, args.draws.results[blockIdx.x].top);
  if (lane_id() == 0) put_draw(args.draws, logits, token, winner.candidate.id, winner.raw - log_total, finite);
}
