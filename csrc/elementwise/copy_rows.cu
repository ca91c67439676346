// copy_rows: out = rows, where `out` may be some of a wider tensor's columns.
//
// Shapes:  rows, out [tokens, 8 * vec8s].
// Launch:  threads take vec8s in turn.
#include "common/common.cuh"

struct Args {
  const Element* rows;
  Element* out;
  int tokens;
  int vec8s;
  int out_stride;
};

KERNEL(copy_rows, 256, 4) {
  if (RELEASES) release_next_kernel();
  await_previous_kernel();
  for (uint32_t index = thread_in_grid(); index < args.tokens * args.vec8s; index += threads_in_grid()) {
    const int64_t token = index / args.vec8s, at = index % args.vec8s * 8;
    Elements<8>::load(args.rows + 8 * int64_t(index)).store(args.out + token * args.out_stride + at);
  }
}
