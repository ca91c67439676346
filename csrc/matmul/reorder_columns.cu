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
    const auto element = [&](int i) -> uint32_t {
      const int column = args.order[index % args.vec8s * 8 + i];
      return column < 0 ? 0 : x[column];
    };
    Elements<8> vec8;
#pragma unroll
    for (int i = 0; i < 4; i++) vec8.pairs[i] = element(2 * i) | element(2 * i + 1) << 16;
    vec8.store(args.out + 8 * int64_t(index));
  }
}
