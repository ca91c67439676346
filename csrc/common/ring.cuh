// A ring of shared-memory slots that one warp fills from global memory and READERS warps read.
//
// Every thread keeps its own Ring and walks the slots in the same order. Whole warps call each method.
#pragma once
#include "common/common.cuh"

// A box is rows of 64 elements whose 16-byte pieces are swizzled, so that 8 rows at one column share no bank.
constexpr int BOX_ROW_BYTES = 128;
__device__ inline int box_offset(int row, int piece) { return row * BOX_ROW_BYTES + (piece ^ row % 8) * 16; }

// The same across boxes of ROWS rows that lie one after another.
template <int ROWS> __device__ inline int boxes_offset(int row, int piece) {
  return piece / 8 * ROWS * BOX_ROW_BYTES + box_offset(row, piece % 8);
}

// A contiguous matrix that is read in boxes.
struct Boxed {
  TensorMap map;
  const Element* values;
  int rows;
  int columns;
};

// With STORERS, that many threads fill a slot by their own stores, and not by copies.
// The BLOCKS of a cluster have the same contents in their rings, and each copies its part of a slot to all.
template <int SLOTS, int SLOT_BYTES, int READERS, int STORERS = 0, int BLOCKS = 1> class Ring {
 public:
  static_assert(SLOTS >= 1, "one slot does not fit in this GPU's shared memory");

  struct Storage {
    alignas(16) uint8_t slots[SLOTS][SLOT_BYTES];  // Boxes need it to start at a multiple of 1024 bytes.
    uint64_t full[SLOTS], empty[SLOTS];
  };

  // The whole block constructs it together.
  __device__ explicit Ring(Storage& storage) : storage(storage) {
    if (threadIdx.x < SLOTS) {
      barrier_init(storage.full + threadIdx.x, STORERS ? STORERS : HOPPER ? 1 : 32);
      barrier_init(storage.empty + threadIdx.x, READERS * BLOCKS);
      fence_copy_engine();
    }
    __syncthreads();
  }

  // Waits until fewer than so many bytes' worth of slots are on their way. A whole ring asked for at once would queue
  // in front of the loads that the running kernel is waiting for.
  template <int BYTES> __device__ void limit_in_flight() {
    constexpr int BACK = most(1, (BYTES + SLOT_BYTES / 2) / SLOT_BYTES);
    if (HOPPER && BACK < SLOTS) barrier_wait(storage.full + (slot < BACK ? slot + SLOTS : slot) - BACK, slot < BACK ? phase ^ 1 : phase);
  }

  // `bytes` is the total of the copies that follow.
  __device__ uint8_t* begin_fill(uint32_t bytes) {
    barrier_wait(storage.empty + slot, phase ^ 1);
#if HOPPER
    if (!STORERS && lane_id() == 0) barrier_expect(storage.full + slot, bytes);
    __syncwarp();
#endif
    return storage.slots[slot];
  }

  __device__ void copy_runs(uint8_t* to, int to_stride, const uint8_t* from, int64_t from_stride, int runs, int bytes) {
#if HOPPER
    if (elect_lane())
#pragma unroll 4
      for (int run = 0; run < runs; run++) copy_bulk(to + run * to_stride, from + run * from_stride, bytes, storage.full + slot);
#else
    for (int run = 0; run < runs; run++)
      for (int at = 16 * lane_id(); at < bytes; at += 512)
        copy_16(to + run * to_stride + at, from + run * from_stride + at, true);
#endif
  }

  // BOXES boxes of ROWS rows, side by side in the matrix. What lies outside the matrix reads as zero.
  template <int ROWS, int BOXES, int ROWS_APART = ROWS>
  __device__ void copy_boxes(uint8_t* to, const Boxed& matrix, int first_row, int first_column, bool once = false) {
#if HOPPER
    if (elect_lane())
      for (int box = 0; box < BOXES; box++)
        copy_box(to + box * ROWS_APART * BOX_ROW_BYTES, &matrix.map, first_column + 64 * box, first_row, storage.full + slot, once);
#else
    for (int i = lane_id(); i < ROWS * BOXES * 8; i += 32) {
      const int row = i / (BOXES * 8), piece = i % (BOXES * 8), column = first_column + 8 * piece;
      const bool inside = first_row + row < matrix.rows && column >= 0 && column < matrix.columns;
      copy_16(to + boxes_offset<ROWS_APART>(row, piece),
              matrix.values + (inside ? int64_t(first_row + row) * matrix.columns + column : 0), inside);
    }
#endif
  }

  template <int ROWS> __device__ void copy_shared_box(uint8_t* to, const Boxed& matrix, int first_row, int first_column) {
    const int skipped = blockIdx.x % BLOCKS * (ROWS / BLOCKS);
    if constexpr (BLOCKS == 1) copy_boxes<ROWS, 1>(to, matrix, first_row, first_column);
#if HOPPER
    else if (elect_lane()) copy_box_to_cluster<BLOCKS>(to + skipped * BOX_ROW_BYTES, &matrix.map, first_column, first_row + skipped, storage.full + slot);
#endif
  }

  __device__ void end_fill() {
    if (STORERS) fence_copy_engine(), barrier_arrive(storage.full + slot);
#if !HOPPER
    if (!STORERS) barrier_arrive_after_copies(storage.full + slot);
#endif
    advance();
  }

  // The filling warp's last call. A block must outlast the releases of its cluster.
  __device__ void finish_filling() {
    for (int i = 0; BLOCKS > 1 && i < SLOTS; i++) barrier_wait(storage.empty + slot, phase ^ 1), advance();
#if !HOPPER
    await_copies();
#endif
  }

  __device__ uint8_t* begin_read() {
    barrier_wait(storage.full + slot, phase);
    return storage.slots[slot];
  }

  __device__ void end_read() { release(0), advance(); }

  // For a reader that moves on before it has done with a slot: it releases the one that is so many `back`.
  __device__ void advance() {
    if (++slot == SLOTS) slot = 0, phase ^= 1;
  }

  __device__ void release(int back) {
    uint64_t* barrier = storage.empty + (slot < back ? slot + SLOTS : slot) - back;
    __syncwarp();
    if (BLOCKS == 1 && lane_id() == 0) barrier_arrive(barrier);
#if HOPPER
    if (BLOCKS > 1 && lane_id() < BLOCKS) barrier_arrive_in_block(barrier, lane_id());
#endif
  }

 private:
  Storage& storage;
  int slot = 0, phase = 0;
};
