// gather_rows: out[i] = table[indices[i] - first_row], or zeros where the table has no such row.
//
// Shapes:  table [rows, table_stride]; out [count, width]; width % 8 == 0.
// Launch:  one block for each row of out. It releases no kernel early, so a step's first one is a full barrier:
//          later kernels may read what begin_step wrote without waiting.
#include "common.cuh"

struct Args {
  const int* indices;
  const Element* table;
  Element* out;
  int index_stride;
  int first_row;
  int rows;
  int table_stride;
  int width;
};

KERNEL(gather_rows, 512, 2) {
  const int64_t row = args.indices[blockIdx.x * args.index_stride] - args.first_row;
  for (int at = 8 * threadIdx.x; at < args.width; at += 8 * blockDim.x) {
    const auto piece = row >= 0 && row < args.rows ? Elements<8>::load(args.table + row * args.table_stride + at) : Elements<8>{};
    piece.store(args.out + int64_t(blockIdx.x) * args.width + at);
  }
}
