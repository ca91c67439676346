// global_argmax: draws each row's token from every rank's local_argmax of its own logits, and appends it.
//
// That is exact where no filter applies and no likeliest tokens are listed.
// Shapes:  chunks [ranks, rows, chunk_count].
// Launch:  one warp for each row.
#include "sampling/sampling.cuh"

struct Args {
  Logits logits;
  const VocabChunk* chunks;
  Result* results;
  int ranks;
  int chunk_count;
};

KERNEL(global_argmax, 32, 1) {
  const Logits& logits = args.logits;
  const int row = blockIdx.x, token_index = logits.logit_tokens[row];
  if (token_index < 0) return;
  Candidate best;
  float best_raw = 0, peak = -3e38f, total = 0;
#pragma unroll 4
  for (int i = lane_id(); i < args.ranks * args.chunk_count; i += 32) {
    const VocabChunk chunk = args.chunks[(i / args.chunk_count * gridDim.x + row) * args.chunk_count + i % args.chunk_count];
    if (chunk.best.beats(best)) best = chunk.best, best_raw = chunk.best_raw;
    const float new_peak = fmaxf(peak, chunk.raw_peak);
    total = total * __expf(peak - new_peak) + chunk.raw_total * __expf(chunk.raw_peak - new_peak), peak = new_peak;
  }
  const float highest = warp_max(peak), log_total = highest + logf(warp_sum(total * __expf(peak - highest)));
  const Candidate winner = best.best_of_warp();
  const float raw = warp_sum(best.id == winner.id ? best_raw : 0);
  if (lane_id() > 0) return;
  const bool finite = fabsf(log_total) < INFINITE && fabsf(winner.score) < INFINITE;
  const Token token = logits.tokens[token_index];
  logits.history[int64_t(token.slot) * logits.history_stride + token.position + 1] = finite ? winner.id : 0;
  args.results[row].id = finite ? winner.id : -1, args.results[row].logprob = raw - log_total;
}
