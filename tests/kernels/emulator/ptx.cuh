// Stands in for csrc/common/ptx.cuh. Copies finish at once, so this finds wrong indices and deadlocks, but no races.
#pragma once
#include "cuda.h"

struct alignas(64) TensorMap {
  const uint16_t* values;
  int64_t rows, columns, tile_rows, strip_bytes;
  uint8_t unused[88];
};

alignas(1024) static uint8_t shared_memory[232448];
static uint8_t* dynamic_shared() { return shared_memory; }

static float widen(uint32_t bits) { return HALF ? std::bit_cast<_Float16>(uint16_t(bits)) : __uint_as_float(bits << 16); }
static uint32_t narrow(double value) {
  if (HALF) return std::bit_cast<uint16_t>(_Float16(value));
  const uint32_t bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static uint32_t pack(float first, float second) { return narrow(first) | narrow(second) << 16; }
static float2 unpack(uint32_t pair) { return {widen(pair), widen(pair >> 16)}; }
static uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) { return narrow(double(widen(a >> shift)) * widen(b >> shift) + widen(c >> shift)); };
  return half(0) | half(16) << 16;
}

static uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; i++)
    if (selector >> 4 * i & 8) word = word >> 8 * i & 128 ? word | 255u << 8 * i : word & ~(255u << 8 * i);
  return word;
}
static float exp2_fast(float power) { return exp2f(power); }
static float reciprocal_fast(float value) { return 1 / value; }
static void set_graph_condition(uint64_t, bool) { emulator::require(false, "there is no graph"); }
static void prefetch(const void*) {}
static void prefetch_bulk(const void*, uint32_t) {}
static void prefetch_map(const TensorMap*) {}
static void store_now(uint4* to, uint4 words) { *to = words; }
static uint4 load_now(const uint4* from) { return *from; }
static uint64_t nanoseconds() {
  static uint64_t now;
  return now += 1000000;
}

struct Fragments { uint32_t a[4], b[2]; };

template <class B> static void multiply_rows(float (&c)[4], const Fragments* all, B b) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++) c[i] += widen(all[4 * g + k / 2 % 4].a[i / 2 + k / 8 * 2] >> k % 2 * 16) * b(2 * t + i % 2, k);
}

static void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const Fragments* all = emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  multiply_rows(c, all, [&](int n, int k) { return widen(all[4 * n + k / 2 % 4].b[k / 8] >> k % 2 * 16); });
}

static uint16_t& swizzled(const void* tma_tile, int row, int column) {
  const size_t at = static_cast<const uint8_t*>(tma_tile) - shared_memory + 128 * row + 2 * column;
  emulator::require(at < sizeof shared_memory, "a TMA tile lies outside shared memory");
  return *reinterpret_cast<uint16_t*>(shared_memory + (at ^ (at >> 7 & 7) << 4));
}

template <int ROWS, bool TRANSPOSED = false>
static void wgmma(float (*c)[4], const uint32_t (&a)[4], const uint8_t* tma_tiles, int offset) {
  const Fragments* all = emulator::exchange(Fragments{{a[0], a[1], a[2], a[3]}});
  for (int j = 0; j < ROWS / 8; j++)
    multiply_rows(c[j], all, [&](int n, int k) {
      return widen(TRANSPOSED ? swizzled(tma_tiles + offset + j / 8 * 8192, k, j % 8 * 8 + n) : swizzled(tma_tiles + offset, 8 * j + n, k));
    });
}

static float from_e4m3(int code) {
  const int exponent = code >> 3 & 15;
  return ldexpf((code & 7) + (exponent ? 8 : 0), max(exponent, 1) - 10) * (code & 128 ? -1 : 1);
}

template <int ROWS, bool FP8> static void wgmma_from_shared(float (*c)[4], const uint8_t* left, const uint8_t* right, int offset) {
  for (int i = 0; i < ROWS / 2; i++)
    for (int k = 0; k < 16; k++) {
      const uint16_t a = swizzled(left + offset, threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + i % 4 / 2 * 8, k);
      const uint16_t b = swizzled(right + offset, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
      c[i / 4][i % 4] += FP8 ? from_e4m3(a) * from_e4m3(b) + from_e4m3(a >> 8) * from_e4m3(b >> 8) : widen(a) * widen(b);
    }
}
static void wgmma_fence() {}
static void wgmma_commit() {}
template <int RUNNING = 0> static void wgmma_wait() {}
template <int COUNT> static void give_up_registers() {}
template <int COUNT> static void take_registers() {}
template <class T> static void pin(T&) {}

static void load_matrices(uint32_t (&a)[4], const void* row) {
  const uint4* rows = emulator::exchange(*static_cast<const uint4*>(row));
  for (int i = 0; i < 4; i++) a[i] = (&rows[8 * i + threadIdx.x % 32 / 4].x)[threadIdx.x % 4];
}

static uint32_t transpose_matrix(uint32_t pair) {
  const uint32_t* all = emulator::exchange(pair);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto element = [&](int row) { return all[4 * row + g / 2] >> g % 2 * 16 & 0xffff; };
  return element(2 * t) | element(2 * t + 1) << 16;
}

static void load_matrices_transposed(uint32_t (&a)[4], const void* row) {
  load_matrices(a, row);
  for (uint32_t& pair : a) pair = transpose_matrix(pair);
}

static bool elect_lane() { return threadIdx.x % 32 == 0; }
static void release_next_kernel() {}
static void await_previous_kernel() {}
static void fence_async_proxy() {}
template <int THREADS> static void sync_first() { emulator::meet(emulator::block_barriers[1], THREADS); }

struct Barrier { int32_t bytes; uint32_t arrivals : 12, pending : 12, phase : 1; };

static void barrier_update(uint64_t* word, int arrivals, int bytes) {
  Barrier& barrier = *reinterpret_cast<Barrier*>(word);
  emulator::require(barrier.pending >= arrivals, "too many arrivals at a barrier");
  barrier.pending -= arrivals, barrier.bytes += bytes, emulator::progress++;
  if (barrier.pending == 0 && barrier.bytes == 0) barrier.pending = barrier.arrivals, barrier.phase ^= 1;
}
static void barrier_init(uint64_t* word, uint32_t arrivals) { *reinterpret_cast<Barrier*>(word) = {0, arrivals, arrivals, 0}; }
static void barrier_arrive(uint64_t* word) { barrier_update(word, 1, 0); }
static void barrier_expect(uint64_t* word, int bytes) { barrier_update(word, 1, bytes); }
static void barrier_arrive_after_copies(uint64_t* word) { barrier_arrive(word); }
static void barrier_wait(uint64_t* word, int parity) {
  while (reinterpret_cast<Barrier*>(word)->phase == parity) emulator::yield();
  __syncwarp();  // A warp's lanes see a phase together.
}

template <bool THROUGH_L1 = false> static void copy_16(void* to, const void* from, bool valid) {
  emulator::require((uintptr_t(to) | uintptr_t(from)) % 16 == 0, "a copy is not aligned");
  valid ? memcpy(to, from, 16) : memset(to, 0, 16);
}
static void end_copy_group() {}
template <int PENDING> static void await_copy_groups() {}
static void await_copies() {}

static void copy_bulk(uint8_t* to, const uint8_t* from, int bytes, uint64_t* barrier) {
  emulator::require(bytes % 16 == 0, "a copy's size is not aligned");
  for (int at = 0; at < bytes; at += 16) copy_16(to + at, from + at, true);
  barrier_update(barrier, 0, -bytes);
}

static void tma_load(uint8_t* to, const TensorMap* map, int column, int row, uint64_t* barrier, bool) {
  if (const int64_t bytes = map->strip_bytes) {
    emulator::require((to - shared_memory) % 128 == 0, "a TMA tile is not aligned");
    for (int64_t r = row; r < row + map->tile_rows; r++)
      for (int at = 0; at < bytes; at += 16) copy_16(to + (r - row) * bytes + at, map->values + r * map->columns + 4 * column + at / 2, r < map->rows);
    return barrier_update(barrier, 0, -bytes * map->tile_rows);
  }
  emulator::require((to - shared_memory) % 1024 == 0 && column % 8 == 0, "a TMA tile is not aligned");
  for (int64_t r = row; r < row + map->tile_rows; r++)
    for (int c = column; c < column + 64; c++)
      swizzled(to, r - row, c - column) = r < map->rows && c >= 0 && c < map->columns ? map->values[r * map->columns + c] : 0;
  barrier_update(barrier, 0, -128 * map->tile_rows);
}

// Blocks run one after another, so a block does its cluster's other parts itself.
static void sync_cluster() {}
static void barrier_arrive_in_block(uint64_t* word, int) { barrier_arrive(word); }
template <int BLOCKS> static void tma_load_multicast(uint8_t* to, const TensorMap* map, int column, int row, uint64_t* barrier) {
  for (int block = 0; block < BLOCKS; block++) {
    const int rows = (block - int(blockIdx.x % BLOCKS)) * map->tile_rows;
    tma_load(to + 128 * rows, map, column, row + rows, barrier, false);
  }
}
