// sort_pairs: lists the pairs by expert, in groups of up to GROUP_TOKENS. See routes.cuh.
//
// Launch:  one block. It lets no kernel start early, so that the matmul finds every SM empty.
#include "experts/routing.cuh"

struct Args {
  Router router;
  Routes routes;
  const int* picks;
};

KERNEL(sort_pairs, 1024, 1) {
  __shared__ Sorter<false, GROUP_TOKENS> sorter;
  sorter.clear();
  __syncthreads();
  await_previous_kernel();
  sorter.sort(args.router, args.picks, args.routes);
}
