// prepare_qkv: norms and rotates queries in place, and writes keys and values to their pages. See heads.cuh.
//
// It also zeroes the values that follow a row in its last page. prefill_attention multiplies those by zero, and a
// stale NaN would survive that.
// Launch:  warps take the query, key and value heads of all tokens in turn.
#include "heads.cuh"

struct Args {
  Heads heads;
  const Token* tokens;
  int token_count;
};

KERNEL(prepare_qkv, 256, 4) {
  if (RELEASES) release_next_kernel();
  await_previous_kernel();
  const Heads& heads = args.heads;
  const int per_token = heads.query_heads + (heads.keys ? 2 * heads.kv_heads : 0);
  for (int item = blockIdx.x * 8 + warp_id(); item < args.token_count * per_token; item += gridDim.x * 8) {
    const int index = item / per_token, head = item % per_token, kv_head = head - heads.query_heads;
    const Token token = args.tokens[index];
    if (token.kv_index < 0) continue;
    if (kv_head < 0) {
      const auto query = rotated(heads, query_of(heads, index, head), heads.query_gain, token);
      __syncwarp();  // Other lanes read our elements as their partners.
      query.store(query_of(heads, index, head));
    } else if (kv_head < heads.kv_heads) {
      append_key(heads, token, index, kv_head);
    } else {
      append_value(heads, token, index, kv_head - heads.kv_heads);
      for (int at = token.kv_index + 1; token.ends_row && at % PAGE_TOKENS; at++)
        Head<VALUE_DIM>().store_cached(value_at(heads, kv_head - heads.kv_heads, at));
    }
  }
}
