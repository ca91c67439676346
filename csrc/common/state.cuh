// Finds the pieces of a slot's recurrent state, which lie anywhere in the pool. See StatePieces in kernels/operands.py.
//
// Only the host writes the table, so it may be read before await_previous_kernel.
#pragma once
#include "common/common.cuh"

struct StatePieces {
  uint8_t* pool;
  const int* table;  // [slots, table_stride] of pages
  int table_stride;
  int snapshot_column;
  int first;
  int per_page;
  int piece_bytes;
  int page_bytes;
};

__device__ inline uint8_t* piece_at(const StatePieces& pieces, int slot, int index, int column = 0) {
  const int number = pieces.first + index;
  const int64_t page = pieces.table[slot * pieces.table_stride + column + number / pieces.per_page];
  return pieces.pool + page * pieces.page_bytes + number % pieces.per_page * pieces.piece_bytes;
}

// Where the slot's next snapshot of this piece goes.
__device__ inline uint8_t* snapshot_piece_at(const StatePieces& pieces, int slot, int index) {
  return piece_at(pieces, slot, index, pieces.snapshot_column);
}
