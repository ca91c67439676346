// reorder_columns: out[t, p] = x[t, order[p]], or zero where that is negative. It serves act-order weights whose
// input was not written in their order to begin with.
//
// Shapes:  out [tokens, 8 * pieces].
// Launch:  threads take pieces in turn.
#include "common/common.cuh"

struct Args {
  const Element* x;
  const int* order;
  Element* out;
  int tokens;
  int pieces;
  int x_stride;
};

KERNEL(reorder_columns, 256, 4) {
  if (RELEASES) release_next_kernel();
  await_previous_kernel();
  for (uint32_t index = thread_in_grid(); index < args.tokens * args.pieces; index += threads_in_grid()) {
    const Element* x = args.x + int64_t(index / args.pieces) * args.x_stride;
    const auto element = [&](int i) -> uint32_t {
      const int column = args.order[index % args.pieces * 8 + i];
      return column < 0 ? 0 : x[column];
    };
    Elements<8> piece;
#pragma unroll
    for (int i = 0; i < 4; i++) piece.pairs[i] = element(2 * i) | element(2 * i + 1) << 16;
    piece.store(args.out + 8 * int64_t(index));
  }
}
