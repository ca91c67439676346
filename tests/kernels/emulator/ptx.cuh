// Stands in for csrc/common/ptx.cuh. Copies and tensor-core instructions finish at once, so no missing wait for one shows.
#pragma once
#include "cuda.h"

using emulator::TensorMap, emulator::Operand, emulator::nanoseconds, emulator::barrier_init, emulator::barrier_wait;

static uint8_t* dynamic_shared() { return emulator::shared_memory(); }

static float widen(uint32_t bits) { return HALF ? __builtin_bit_cast(_Float16, uint16_t(bits)) : __uint_as_float(bits << 16); }
static uint32_t narrow(double value) {
  if (HALF) return __builtin_bit_cast(uint16_t, _Float16(value));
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
static void set_graph_condition(uint64_t, bool) { emulator::fail("there is no graph"); }
static void prefetch(const void*) {}
static void prefetch_bulk(const void*, uint32_t) {}
static void prefetch_map(const TensorMap*) {}
// Peers' memory is no argument of the kernel.
static void store_now(uint4* to, uint4 words) { emulator::copy_unchecked(to, &words, sizeof words); }
static uint4 load_now(const uint4* from) {
  uint4 words;
  emulator::copy_unchecked(&words, from, sizeof words);
  return words;
}

constexpr emulator::Format ELEMENT_FORMAT = HALF ? emulator::FP16 : emulator::BF16;

static void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const uint32_t b[] = {b0, b1};
  emulator::multiply(c, 8, ELEMENT_FORMAT, {a}, {b});
}

template <int ROWS, bool TRANSPOSED = false>
static void wgmma(float (*c)[4], const uint32_t (&a)[4], const uint8_t* tiles, int offset) {
  emulator::multiply(*c, ROWS, ELEMENT_FORMAT, {a}, {tiles + offset, TRANSPOSED ? Operand::TRANSPOSED_TILE : Operand::TILE});
}

template <int ROWS, bool FP8> static void wgmma_from_shared(float (*c)[4], const uint8_t* left, const uint8_t* right, int offset) {
  emulator::multiply(*c, ROWS, FP8 ? emulator::E4M3 : ELEMENT_FORMAT, {left + offset, Operand::TILE}, {right + offset, Operand::TILE});
}
static void wgmma_fence() {}
static void wgmma_commit() {}
template <int RUNNING = 0> static void wgmma_wait() {}
template <int COUNT> static void give_up_registers() {}
template <int COUNT> static void take_registers() {}
template <class T> static void pin(T&) {}

static void load_matrices(uint32_t (&a)[4], const void* row) { emulator::load_matrices(a, row, false); }
static void load_matrices_transposed(uint32_t (&a)[4], const void* row) { emulator::load_matrices(a, row, true); }

static uint32_t transpose_matrix(uint32_t pair) {
  const uint32_t* all = emulator::exchange(pair);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto element = [&](int row) { return all[4 * row + g / 2] >> g % 2 * 16 & 0xffff; };
  return element(2 * t) | element(2 * t + 1) << 16;
}

static bool elect_lane() { return threadIdx.x % 32 == 0; }
static void release_next_kernel() { emulator::release_next_kernel(); }
static void await_previous_kernel() { emulator::await_previous_kernel(); }
static void fence_async_proxy() {}
template <int THREADS> static void sync_first() { emulator::sync_threads(1, THREADS); }

static void barrier_arrive(uint64_t* word) { emulator::barrier_update(word, 1, 0); }
static void barrier_expect(uint64_t* word, int bytes) { emulator::barrier_update(word, 1, bytes); }
static void barrier_arrive_after_copies(uint64_t* word) { barrier_arrive(word); }

template <bool THROUGH_L1 = false> static void copy_16(void* to, const void* from, bool valid) { emulator::copy_bytes(to, from, 16, valid); }
static void end_copy_group() {}
template <int PENDING> static void await_copy_groups() {}
static void await_copies() {}

static void copy_bulk(uint8_t* to, const uint8_t* from, int bytes, uint64_t* barrier) {
  emulator::copy_bytes(to, from, bytes, true);
  emulator::barrier_update(barrier, 0, -bytes);
}

static void tma_load(uint8_t* to, const TensorMap* map, int column, int row, uint64_t* barrier, bool) {
  emulator::copy_tile(to, map, column, row, barrier);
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
