// mean_squares: out[t] = (sum of queries[t]^2 / query_total, sum of keys[t]^2 / key_total), for norms across heads.
//
// Shapes:  the widths are this rank's, in whole vec8s, and the totals are the model's.
// Launch:  warps take a token's queries or its keys in turn.
// Order:   lane i sums vec8s i, i + 32 and so on, and then the warp folds.
#include "common/common.cuh"

struct Args {
  const Element* queries;
  const Element* keys;
  float* out;
  int tokens;
  int query_stride;
  int key_stride;
  int query_width;
  int key_width;
  int query_total;
  int key_total;
};

KERNEL(mean_squares, 128, 4) {
  if (RELEASES) release_next_kernel();
  await_previous_kernel();
  for (int item = warp_id() * gridDim.x + blockIdx.x; item < 2 * args.tokens; item += 4 * gridDim.x) {
    const int64_t token = item / 2;
    const Element* row = item % 2 ? args.keys + token * args.key_stride : args.queries + token * args.query_stride;
    float squares = 0;
#pragma unroll 8
    for (int at = 8 * lane_id(); at < (item % 2 ? args.key_width : args.query_width); at += 256) {
      const auto values = Elements<8>::load(row + at);
#pragma unroll
      for (int i = 0; i < 8; i++) squares = fmaf(values[i], values[i], squares);
    }
    squares = warp_sum(squares);
    if (lane_id() == 0) args.out[item] = squares / (item % 2 ? args.key_total : args.query_total);
  }
}
