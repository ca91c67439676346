// pick_experts: each token's picks and their weights, for steps whose matmuls do not route by themselves.
//
// Shapes:  picks [tokens, slots]. See routing.cuh.
// Launch:  a warp for each token.
#include "experts/routing.cuh"

struct Args {
  Router router;
  int* picks;
};

KERNEL(pick_experts, 128, 4) {
  release_next_kernel();
  const int token = 4 * blockIdx.x + warp_id();
  const Picker<1> picker(args.router, token, 0);
  await_previous_kernel();
  picker.pick(args.router, args.picks);
  if (token < args.router.token_count) weigh(args.router, token, args.picks);
}
