// gather_rows: out[i] = table[indices[i]], or zeros for a negative index.
//
// Shapes:  table [rows, width]; out [count, width]; width % 8 == 0.
// Launch:  one block for each row of out.
#include "common/common.cuh"

struct Args {
  const int* indices;
  const Element* table;
  Element* out;
  int width;
};

KERNEL(gather_rows, 512, 2) {
  await_previous_kernel();
  const int64_t row = args.indices[blockIdx.x];
  for (int at = 8 * threadIdx.x; at < args.width; at += 8 * blockDim.x)
    (row < 0 ? Elements<8>{} : Elements<8>::load(args.table + row * args.width + at)).store(args.out + int64_t(blockIdx.x) * args.width + at);
}
