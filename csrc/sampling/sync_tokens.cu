// sync_tokens: gives each constrained slot the token that rank 0 drew for it under a mask, in place of its own.
//
// Shapes:  results [rows], which rank 0 has sent.
// Launch:  a thread for each row.
#include "sampling/sampling.cuh"

struct Args {
  Logits logits;
  const Result* results;
  int rows;
};

KERNEL(sync_tokens, 32, 1) {
  const Logits& logits = args.logits;
  const int row = blockIdx.x * 32 + threadIdx.x;
  if (row >= args.rows || logits.logit_tokens[row] < 0) return;
  const Token token = logits.tokens[logits.logit_tokens[row]];
  if (logits.slots[token.slot].constrained) next_token(logits, token) = max(0, args.results[row].id);
}
