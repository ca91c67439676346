// merge_latent: out [rows, heads, LATENT_DIM] = each absorbed token's splits, merged. See merge_splits.
//
// Launch:  threads take vec8s in turn.
#include "latent/latent.cuh"

struct Args {
  LatentWork work;
  Partials partials;
  Element* out;
};

// Its 64 registers leave room for latent_attention's.
KERNEL(merge_latent, 256, 4) {
  if (RELEASES) release_next_kernel();
  constexpr int VEC8S = LATENT_DIM / 8;
  const int heads = args.partials.heads, count = args.work.counts[ABSORBED_COUNT] * heads * VEC8S;
  for (int index = thread_in_grid(); index < count; index += threads_in_grid()) {
    const Absorbed row = args.work.absorbed[index / VEC8S / heads];
    await_previous_kernel();
    merge_splits<LATENT_DIM>(args.partials, row, index / VEC8S % heads, index % VEC8S * 8).store(args.out + 8 * int64_t(index));
  }
  await_previous_kernel();
}
