// A ring of shared-memory stages that one warp fills from global memory and READERS warps read.
//
// Every thread keeps its own Ring and walks the stages in the same order. Whole warps call each method.
#pragma once
#include "common/common.cuh"

// A TMA tile is rows of 64 elements whose vec8s are swizzled, so that 8 rows at one column share no bank.
constexpr int TMA_ROW_BYTES = 128;
__device__ inline int swizzled_offset(int row, int vec8) { return row * TMA_ROW_BYTES + (vec8 ^ row % 8) * 16; }

// The same across TMA tiles of ROWS rows that lie one after another.
template <int ROWS> __device__ inline int tma_tiles_offset(int row, int vec8) {
  return vec8 / 8 * ROWS * TMA_ROW_BYTES + swizzled_offset(row, vec8 % 8);
}

// A contiguous matrix that is read in TMA tiles.
struct TmaMatrix {
  TensorMap map;
  const Element* values;
  int rows;
  int columns;
};

// With STORERS, that many threads fill a stage by their own stores, and not by copies.
// The BLOCKS of a cluster have the same contents in their rings, and each copies its part of a stage to all.
template <int STAGES, int STAGE_BYTES, int READERS, int STORERS = 0, int BLOCKS = 1> class Ring {
 public:
  static_assert(STAGES >= 1, "one stage does not fit in this GPU's shared memory");

  struct Storage {
    alignas(16) uint8_t stages[STAGES][STAGE_BYTES];  // TMA tiles need it to start at a multiple of 1024 bytes.
    uint64_t full[STAGES], empty[STAGES];
  };

  // The whole block constructs it together.
  __device__ explicit Ring(Storage& storage) : storage(storage) {
    if (threadIdx.x < STAGES) {
      barrier_init(storage.full + threadIdx.x, STORERS ? STORERS : TMA ? 1 : 32);
      barrier_init(storage.empty + threadIdx.x, READERS * BLOCKS);
      fence_async_proxy();
    }
    __syncthreads();
  }

  // Waits until fewer than so many bytes' worth of stages are on their way. A whole ring asked for at once would queue
  // in front of the loads that the running kernel is waiting for.
  template <int BYTES> __device__ void limit_in_flight() {
    constexpr int BACK = most(1, (BYTES + STAGE_BYTES / 2) / STAGE_BYTES);
    if (TMA && BACK < STAGES) barrier_wait(storage.full + (stage < BACK ? stage + STAGES : stage) - BACK, stage < BACK ? phase ^ 1 : phase);
  }

  // `bytes` is the total of the copies that follow.
  __device__ uint8_t* begin_fill(uint32_t bytes) {
    barrier_wait(storage.empty + stage, phase ^ 1);
#if TMA
    if (!STORERS && lane_id() == 0) barrier_expect(storage.full + stage, bytes);
    __syncwarp();
#endif
    return storage.stages[stage];
  }

  __device__ void copy_runs(uint8_t* to, int to_stride, const uint8_t* from, int64_t from_stride, int runs, int bytes) {
#if TMA
    if (elect_lane())
#pragma unroll 4
      for (int run = 0; run < runs; run++) copy_bulk(to + run * to_stride, from + run * from_stride, bytes, storage.full + stage);
#else
    for (int run = 0; run < runs; run++)
      for (int at = 16 * lane_id(); at < bytes; at += 512)
        copy_16(to + run * to_stride + at, from + run * from_stride + at, true);
#endif
  }

  // TMA_TILES of ROWS rows each, side by side in the matrix. What lies outside the matrix reads as zero.
  template <int ROWS, int TMA_TILES, int ROWS_APART = ROWS>
  __device__ void copy_tma_tiles(uint8_t* to, const TmaMatrix& matrix, int first_row, int first_column, bool once = false) {
#if TMA
    if (elect_lane())
      for (int tma_tile = 0; tma_tile < TMA_TILES; tma_tile++)
        tma_load(to + tma_tile * ROWS_APART * TMA_ROW_BYTES, &matrix.map, first_column + 64 * tma_tile, first_row, storage.full + stage, once);
#else
    for (int i = lane_id(); i < ROWS * TMA_TILES * 8; i += 32) {
      const int row = i / (TMA_TILES * 8), vec8 = i % (TMA_TILES * 8), column = first_column + 8 * vec8;
      const bool inside = first_row + row < matrix.rows && column >= 0 && column < matrix.columns;
      copy_16(to + tma_tiles_offset<ROWS_APART>(row, vec8),
              matrix.values + (inside ? int64_t(first_row + row) * matrix.columns + column : 0), inside);
    }
#endif
  }

  template <int ROWS> __device__ void multicast_tma_tile(uint8_t* to, const TmaMatrix& matrix, int first_row, int first_column) {
    const int skipped = blockIdx.x % BLOCKS * (ROWS / BLOCKS);
    if constexpr (BLOCKS == 1) copy_tma_tiles<ROWS, 1>(to, matrix, first_row, first_column);
#if TMA
    else if (elect_lane()) tma_load_multicast<BLOCKS>(to + skipped * TMA_ROW_BYTES, &matrix.map, first_column, first_row + skipped, storage.full + stage);
#endif
  }

  __device__ void end_fill() {
    if (STORERS) fence_async_proxy(), barrier_arrive(storage.full + stage);
#if !TMA
    if (!STORERS) barrier_arrive_after_copies(storage.full + stage);
#endif
    advance();
  }

  // In place of end_fill, for STORERS that used copy_16. They must await_copies before they exit.
  __device__ void end_gather() { barrier_arrive_after_copies(storage.full + stage), advance(); }

  // The filling warp's last call. A block must outlast the releases of its cluster.
  __device__ void finish_filling() {
    for (int i = 0; BLOCKS > 1 && i < STAGES; i++) barrier_wait(storage.empty + stage, phase ^ 1), advance();
#if !TMA
    await_copies();
#endif
  }

  __device__ uint8_t* begin_read() {
    barrier_wait(storage.full + stage, phase);
    return storage.stages[stage];
  }

  __device__ void end_read() { release(0), advance(); }

  // For a reader that moves on before it has done with a stage: it releases the one that is so many `back`.
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }

  __device__ void release(int back) {
    uint64_t* barrier = storage.empty + (stage < back ? stage + STAGES : stage) - back;
    __syncwarp();
    if (BLOCKS == 1 && lane_id() == 0) barrier_arrive(barrier);
#if TMA
    if (BLOCKS > 1 && lane_id() < BLOCKS) barrier_arrive_in_block(barrier, lane_id());
#endif
  }

 private:
  Storage& storage;
  int stage = 0, phase = 0;
};
