// reorder_columns: out[t, p] = x[t, order[p]], or zero where that is negative. It serves act-order weights whose
// input was not written in their order to begin with.
//
// Shapes:  out [tokens, 8 * vec8s].
// Launch:  threads take vec8s in turn.
#include "common/common.cuh"

struct Args {
  const Element* x;
  const int* order;
  Element* out;
  int tokens;
  int vec8s;
  int x_stride;
};

KERNEL(reorder_columns, 256, 4) {
  if (RELEASES) release_next_kernel();
  await_previous_kernel();
  for (uint32_t index = thread_in_grid(); index < args.tokens * args.vec8s; index += threads_in_grid()) {
    const Element* x = args.x + int64_t(index / args.vec8s) * args.x_stride;
    Elements<8>::gather(x, args.order + index % args.vec8s * 8).store(args.out + 8 * int64_t(index));
  }
}
