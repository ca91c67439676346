// What the ranks exchange to draw a token from logits that are split between them.
//
// Each filter keeps the logits above some floor, and the draw is the best score above it. So the winner is a *finalist*:
// a token that beats every token with a higher logit. With independent noise, the i-th highest logit is a finalist with
// a chance of at most 1 / i. A row has under 14 on average, and over FINALISTS with a chance below 1e-20.
// The ranks exchange their finalists, and then what each holds above every one of them.
#pragma once
#include "sampling/sampling.cuh"

constexpr int FINALISTS = 64;
constexpr int LISTED_TOP_K = 128;  // As in kernels/limits.py. Top-p needs the weight of the top k.
constexpr int SHORTLIST_WORDS = 432, TALLY_WORDS = 129;

struct Finalist {
  Candidate candidate;
  float logit = INFINITE, raw = 0;
};

struct Shortlist {
  int input_id;  // The token that the row follows, on which the ranks must agree.
  int count;
  float log_total, peak;
  Candidate best, second;         // Before any filter.
  Finalist finalists[FINALISTS];  // By rising logit. A row with no filter has its best, and a scored row its next token.
  float top_k[LISTED_TOP_K];      // In no order.
  Candidate likeliest[MAX_TOP_LOGPROBS];
};

struct Tally {
  float total;  // The weight of the top k.
  struct {
    float weight, count;
  } above[FINALISTS];  // For each of all ranks' finalists, by rising logit.
};

static_assert(sizeof(Shortlist) == 4 * SHORTLIST_WORDS && sizeof(Tally) == 4 * TALLY_WORDS);

__device__ inline bool lists_top_k(const Slot& sampling) {
  return sampling.top_p < 1 && sampling.top_k > 0 && sampling.top_k <= LISTED_TOP_K;
}

struct Gathered {
  const Shortlist* shortlists;  // [ranks, rows]
  int ranks;
};

// Every rank's shortlist for the block's row. A whole warp calls each method.
struct Shortlists : Gathered {
  __device__ const Shortlist& operator[](int rank) const { return shortlists[rank * gridDim.x + blockIdx.x]; }

  __device__ float peak() const {
    float peak = -INFINITE;
    for (int rank = 0; rank < ranks; rank++) peak = fmaxf(peak, (*this)[rank].peak);
    return peak;
  }

  // Where there is none, its logit is infinite.
  __device__ Finalist best_above(float floor) const {
    Finalist best;
    for (int rank = 0; rank < ranks; rank++)
      for (int i = lane_id(); i < (*this)[rank].count; i += 32)
        if (const Finalist each = (*this)[rank].finalists[i]; each.logit > floor && each.candidate.beats(best.candidate)) best = each;
    const Candidate winner = best.candidate.best_of_warp();
    const bool mine = best.candidate.id == winner.id;
    return {winner, warp_max(mine ? best.logit : -INFINITE), warp_max(mine ? best.raw : -INFINITE)};
  }
};
