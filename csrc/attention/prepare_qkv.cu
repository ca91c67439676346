// prepare_qkv: norms and rotates queries in place, and writes keys and values to their pages. See heads.cuh.
//
// It also zeroes the values that follow a segment in its last page. prefill_attention multiplies those by zero, and a
// stale NaN would survive that.
// Launch:  warps take *runs* of a token's query, key and value heads in turn.
#include "attention/heads.cuh"

struct Args {
  Heads heads;
  const Token* tokens;
  int token_count;
  int run;
};

__device__ void prepare(const Heads& heads, const Token& token, int index, int head) {
  const int kv_head = head - heads.query_heads;
  if (kv_head < 0) {
    const auto query = rotated<false>(heads, token, index, head);
    __syncwarp();  // Other lanes read our elements as their partners.
    query.store(query_of(heads, index, head));
  } else if (kv_head < heads.kv_heads) {
    append_key(heads, token, index, kv_head);
  } else {
    append_value(heads, token, index, kv_head - heads.kv_heads);
    for (int at = token.kv_index + 1; token.ends_segment && at % PAGE_TOKENS; at++)
      Head<VALUE_DIM>().store_cached(value_at(heads, kv_head - heads.kv_heads, at));
  }
}

KERNEL(prepare_qkv, 256, 4) {
  if (RELEASES) release_next_kernel();
  const Heads& heads = args.heads;
  const int per_token = heads.query_heads + (heads.keys ? 2 * heads.kv_heads : 0), runs = ceil_div(per_token, args.run);
  for (int item = blockIdx.x * 8 + warp_id(); item < args.token_count * runs; item += gridDim.x * 8) {
    const int index = item / runs, first = item % runs * args.run, end = min(first + args.run, per_token);
    const Token token = args.tokens[index];
    await_previous_kernel();
    for (int head = first; head < end && token.kv_index >= 0; head++) prepare(heads, token, index, head);
  }
  await_previous_kernel();
}
