// gather_pairs: copies each pair's token to its row, for gemm, which reads rows by TMA, and for act-order experts.
//
// Shapes:  out [rows, 8 * vec8s]; orders [stack, 8 * vec8s] or null, each as in reorder_columns.
// Launch:  a warp for each row that there could be.
#include "experts/routing.cuh"

struct Args {
  Router router;
  Routes routes;
  const int* picks;
  const int* orders;
  const Element* x;
  Element* out;
  int vec8s;
  int x_stride;
};

constexpr int AT_ONCE = 4;

KERNEL(gather_pairs, 256, 4) {
  await_previous_kernel();
  const int64_t row = 8 * blockIdx.x + warp_id();
  if (row >= args.routes.totals[1]) return;
  const int pair = args.routes.pairs[row], columns = 8 * args.vec8s;
  const Element* x = args.x + int64_t(pair / SLOTS) * args.x_stride;
  Element* out = args.out + row * columns;
  if (args.orders) {
    const int* order = args.orders + place_in_stack(args.router, args.picks[pair]) * columns;
    for (int at = 8 * lane_id(); at < columns; at += 256) Elements<8>::gather(x, order + at).store(out + at);
    return;
  }
  for (int first = 8 * lane_id(); first < columns; first += 256 * AT_ONCE) {
    Elements<8> vec8s[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) vec8s[i] = Elements<8>::load(x + min(first + 256 * i, columns - 8));
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      if (first + 256 * i < columns) vec8s[i].store(out + first + 256 * i);
  }
}
