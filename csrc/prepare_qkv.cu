// prepare_qkv: norms and rotates queries in place, and writes keys and values to their pages. See heads.cuh.
//
// Launch:  a warp for each query, key and value head; blockIdx.y is the token.
#include "heads.cuh"

struct Args {
  Heads heads;
  const Token* tokens;
};

KERNEL(prepare_qkv, 256, 4) {
  await_previous_kernel();
  const Heads& heads = args.heads;
  const int index = blockIdx.y, head = blockIdx.x * 8 + warp_id(), kv_head = head - heads.query_heads;
  const Token token = args.tokens[index];
  if (token.kv_index < 0) return;
  if (kv_head < 0) {
    const auto query = rotated(heads, query_of(heads, index, head), heads.query_gain, token.position);
    __syncwarp();  // Other lanes read our elements as their partners.
    query.store(query_of(heads, index, head));
  } else if (kv_head < heads.kv_heads) {
    append_key(heads, token, index, kv_head);
  } else if (kv_head < 2 * heads.kv_heads) {
    append_value(heads, token, index, kv_head - heads.kv_heads);
  }
}
