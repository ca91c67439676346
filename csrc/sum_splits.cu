// sum_splits: out = the sum of matrix_product's partial results.
//
// Shapes:  partials [splits, tokens, width]; out [tokens, out_stride]; width % 4 == 0.
// Launch:  a thread for 4 columns; blockIdx.y is the token.
// Order:   splits ascend.
#include "common.cuh"

struct Args {
  const float* partials;
  Element* out;
  int splits;
  int width;
  int out_stride;
};

KERNEL(sum_splits, 256, 4) {
  release_next_kernel();
  await_previous_kernel();
  const int column = 4 * (blockIdx.x * 256 + threadIdx.x);
  if (column >= args.width) return;
  float sum[4] = {};
#pragma unroll 4
  for (int64_t split = 0; split < args.splits; split++) {
    const float4 part = *reinterpret_cast<const float4*>(args.partials + (split * gridDim.y + blockIdx.y) * args.width + column);
    sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
  }
  Elements<4>::from(sum).store(args.out + int64_t(blockIdx.y) * args.out_stride + column);
}
