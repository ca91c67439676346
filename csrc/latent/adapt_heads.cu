// adapt_heads: adds each token's adapter of kv_b_proj to what project_heads wrote, with the same ABSORBS, x and out.
//
// Shapes:  lora_a [adapters, width, a_stride]; lora_b [heads * (NOPE_DIM + OUTPUT_DIM), adapters, width].
// Launch:  warps take a row's heads in turn.
// Order:   lane i sums inputs i, i + 32, ..., then warp_sum; an output adds its ranks ascending.
#include "latent/latent.cuh"

struct Args {
  LatentWork work;
  const Token* tokens;
  const Element* lora_a;
  const Element* lora_b;
  const int* ranks;
  const Element* x;
  Element* out;
  int adapters;
  int width;
  int a_stride;
  int x_stride;
  int heads;
};

constexpr int INPUTS = ABSORBS ? NOPE_DIM : LATENT_DIM, OUTPUTS = ABSORBS ? LATENT_DIM : OUTPUT_DIM, EACH = ceil_div(OUTPUTS, 32);

KERNEL(adapt_heads, 256, 4) {
  if (RELEASES) release_next_kernel();
  await_previous_kernel();
  for (int item = blockIdx.x * 8 + warp_id(); item < args.work.counts[ABSORBED_COUNT] * args.heads; item += gridDim.x * 8) {
    const int64_t token = args.work.absorbed[item / args.heads].token, head = item % args.heads, adapter = args.tokens[token].adapter;
    if (adapter < 0) continue;
    const Element* x = ABSORBS ? args.x + token * args.x_stride + head * (ROPE_DIM + NOPE_DIM) + ROPE_DIM : args.x + int64_t(item) * LATENT_DIM;
    Element* out = args.out + (ABSORBS ? int64_t(item) * (LATENT_DIM + ROPE_DIM) : (token * args.heads + head) * OUTPUT_DIM);
    const int b_stride = args.adapters * args.width;
    const Element* a = args.lora_a + adapter * args.width * args.a_stride;
    const Element* b = args.lora_b + (head * (NOPE_DIM + OUTPUT_DIM) + (ABSORBS ? 0 : NOPE_DIM)) * b_stride + adapter * args.width;
    const auto factor = [&](bool of_b, int rank, int at) { return to_float(of_b ? b[at * b_stride + rank] : a[rank * args.a_stride + at]); };
    float sums[EACH] = {};
    for (int rank = 0; rank < args.ranks[adapter]; rank++) {
      float middle = 0;
      for (int at = lane_id(); at < INPUTS; at += 32) middle = fmaf(to_float(x[at]), factor(ABSORBS, rank, at), middle);
      middle = warp_sum(middle);
#pragma unroll
      for (int i = 0; i < EACH; i++)
        if (const int at = 32 * i + lane_id(); at < OUTPUTS) sums[i] = fmaf(middle, factor(!ABSORBS, rank, at), sums[i]);
    }
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (const int at = 32 * i + lane_id(); at < OUTPUTS) out[at] = to_element(to_float(out[at]) + sums[i]);
  }
}
