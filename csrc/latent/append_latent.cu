// append_latent: norms each token's latent and rotates its key, into their pages, and norms its compressed query.
//
// Shapes:  a row of `compressed` is the latent and then the key. `queries` and `normed_queries` have QUERY_RANK columns,
//          and are absent if that is 0.
// Launch:  warps take those three parts of a token in turn.
#include "attention/head.cuh"
#include "latent/latent.cuh"

struct Args {
  LatentPages pages;
  const Token* tokens;
  const Element* compressed;
  const Element* queries;
  const float* latent_gain;
  const float* query_gain;
  const float* angles;
  Element* normed_queries;
  int stride;
  int token_count;
  float eps;
};

constexpr int WARPS = 4, PARTS = QUERY_RANK ? 3 : 2;

SMALL_KERNEL(append_latent, 32 * WARPS) {
  if (RELEASES) release_next_kernel();
  for (int item = warp_id() * gridDim.x + blockIdx.x; item < args.token_count * PARTS; item += gridDim.x * WARPS) {
    const int64_t index = item / PARTS, part = item % PARTS;
    const Token token = args.tokens[index];
    const int64_t row = token.kv_index < 0 ? -1 : pool_row(args.pages, token.kv_index);
    const float* factors = part == 0 ? args.latent_gain : part == 1 ? args.angles + int64_t(token.angle_row) * ROPE_DIM : args.query_gain;
    for (int at = 32 * lane_id(); at < (part == 0 ? LATENT_DIM : part == 1 ? ROPE_DIM : QUERY_RANK); at += 1024) prefetch(factors + at);
    await_previous_kernel();
    const Element* from = args.compressed + index * args.stride;
    if (part == 0 && row >= 0)
      Head<LATENT_DIM>(from, true, factors, args.eps, nullptr, 0).store_cached(args.pages.latents + row * LATENT_DIM * CACHED_BYTES);
    if (part == 1 && row >= 0)
      Head<ROPE_DIM>(from + LATENT_DIM, false, nullptr, 0, factors, ROPE_DIM).store_cached(args.pages.keys + row * ROPE_DIM * CACHED_BYTES);
    if (part == 2)
      Head<most(QUERY_RANK, 4)>(args.queries + index * args.stride, true, factors, args.eps, nullptr, 0).store(args.normed_queries + index * QUERY_RANK);
  }
  await_previous_kernel();
}
