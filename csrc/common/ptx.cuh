// Every PTX instruction that the kernels use, each under a plain name.
//
// HALF              Elements are fp16, else bf16.
// TMA               Copies use the TMA, with its barriers and clusters, else cp.async.
// DEPENDENT_LAUNCH  A kernel may start before the previous one ends.
// WGMMA             Warpgroups multiply together.
// FP8_CONVERSION    One instruction rounds to E4M3.
//
// With the last four off, sm_80's instructions do. kernels/cuda/runtime/gpu.py says which GPU has which.
#pragma once

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

struct alignas(64) TensorMap { uint8_t opaque[128]; };

#if HALF
#define ELEMENT "f16"
#else
#define ELEMENT "bf16"
#endif

__device__ inline uint8_t* dynamic_shared() {
  extern __shared__ __align__(1024) uint8_t memory[];
  // Without the shuffle, the compiler would read a slow special register again before each use.
  return static_cast<uint8_t*>(__cvta_shared_to_generic(__shfl_sync(0xffffffff, uint32_t(__cvta_generic_to_shared(memory)), 0)));
}

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Arithmetic on a pair of elements in one word, the first in the low half.

__device__ inline uint32_t pack(float first, float second) {
  uint32_t pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

__device__ inline float2 unpack(uint32_t pair) {
#if HALF
  float2 values;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
#else
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
#endif
}

// Keeps subnormals.
__device__ inline uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn." ELEMENT "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Picks bytes of (low, high) by the selector's nibbles. A nibble's top bit asks for copies of that byte's sign.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

#if FP8_CONVERSION
// Two bytes, each rounded to the nearest and at most 448 in size.
__device__ inline uint32_t pack_e4m3(float first, float second) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
}
#endif

__device__ inline float exp2_fast(float power) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

__device__ inline float reciprocal_fast(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Into L2.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For memory that another GPU reads or writes meanwhile. Each 8 bytes move as one.

__device__ inline void store_now(uint4* to, uint4 words) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) : "memory");
}

__device__ inline uint4 load_now(const uint4* from) {
  uint4 words;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) : "l"(from) : "memory");
  return words;
}

__device__ inline uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Tensor cores. With g = lane / 4 and t = lane % 4, a lane holds
//   a: rows g, g + 8, g, g + 8 at k = 2t, 2t, 2t + 8, 2t + 8 (and the next k)
//   b: column g at k = 2t and 2t + 8 (and the next k)
//   c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)

__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices; lane i points at row i % 8 of matrix i / 8.
__device__ inline void load_matrices(uint32_t (&a)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(shared_address(row)) : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&a)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(shared_address(row)) : "memory");
}

__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// wgmma (sm_90 only): four warps, each with 16 rows in `a`, times 64 to 256 rows of a TMA tile in shared memory.
// c[j] is as for mma, for the TMA tile's rows 8j to 8j + 7. A group lies between wgmma_fence and wgmma_commit.

#if WGMMA
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// 128-byte swizzle, 1024 bytes from one 8 rows to the next, and 8192 from one TMA tile to the next.
__device__ inline uint64_t wgmma_descriptor(const void* tma_tiles, int offset) {
  return 0x4000004000000000 | ((shared_address(tma_tiles) >> 4 & 0x3fff | 0x2000000) + (offset >> 4));
}

// An instruction names each of its sums, and its other operands are numbered after them.
#define FOUR(j) "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])
#define SUMS(j) FOUR(j), FOUR(j + 1), FOUR(j + 2), FOUR(j + 3), FOUR(j + 4), FOUR(j + 5), FOUR(j + 6), FOUR(j + 7)
#define TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define UNDER_30 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, " TEN(1) TEN(2)
#define UNDER_60 UNDER_30 TEN(3) TEN(4) TEN(5)
#define UNDER_90 UNDER_60 TEN(6) TEN(7) TEN(8)
#define EVERY_SIZE(ISSUE)                                                                                                       \
  if constexpr (ROWS == 64) ISSUE(64, UNDER_30 "%30, %31", 32, 33, 34, 35, 36, 37, SUMS(0));                                    \
  if constexpr (ROWS == 128) ISSUE(128, UNDER_60 "%60, %61, %62, %63", 64, 65, 66, 67, 68, 69, SUMS(0), SUMS(8));               \
  if constexpr (ROWS == 192) ISSUE(192, UNDER_90 "%90, %91, %92, %93, %94, %95", 96, 97, 98, 99, 100, 101, SUMS(0), SUMS(8), SUMS(16)); \
  if constexpr (ROWS == 256)                                                                                                    \
    ISSUE(256, UNDER_90 TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127", 128, 129, 130, 131, 132, 133,  \
          SUMS(0), SUMS(8), SUMS(16), SUMS(24));
#define WGMMA_OP(n, kinds, sums) "wgmma.mma_async.sync.aligned.m64n" #n kinds " {" sums "}, "
#define OF_ELEMENTS "k16.f32." ELEMENT "." ELEMENT

// The operand starts `offset` bytes past `tma_tiles`. TRANSPOSED takes ROWS columns of 16 rows instead, from
// TMA tiles of 64.
template <int ROWS, bool TRANSPOSED = false>
__device__ inline void wgmma(float (*c)[4], const uint32_t (&a)[4], const void* tma_tiles, int offset) {
#define FROM_REGISTERS(n, sums, a0, a1, a2, a3, b, transposed, ...)                                                               \
  asm volatile(WGMMA_OP(n, OF_ELEMENTS, sums) "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", 1, 1, 1, %" #transposed ";"         \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(wgmma_descriptor(tma_tiles, offset)), "n"(int(TRANSPOSED)))
  EVERY_SIZE(FROM_REGISTERS)
}

// The same with the 64 rows in a TMA tile too. It takes 32 bytes of each row: of elements, or with FP8 of E4M3.
template <int ROWS, bool FP8> __device__ inline void wgmma_from_shared(float (*c)[4], const void* left, const void* right, int offset) {
  const uint64_t first = wgmma_descriptor(left, offset), second = wgmma_descriptor(right, offset);
#define FROM_SHARED(n, sums, a, b, _2, _3, _4, _5, ...)                                                                            \
  if constexpr (FP8) asm volatile(WGMMA_OP(n, "k32.f32.e4m3.e4m3", sums) "%" #a ", %" #b ", 1, 1, 1;" : __VA_ARGS__ : "l"(first), "l"(second)); \
  else asm volatile(WGMMA_OP(n, OF_ELEMENTS, sums) "%" #a ", %" #b ", 1, 1, 1, 0, 0;" : __VA_ARGS__ : "l"(first), "l"(second))
  EVERY_SIZE(FROM_SHARED)
}

__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most the latest RUNNING groups are unfinished.
template <int RUNNING = 0> __device__ inline void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory"); }

// A whole warpgroup changes its share of the block's registers.
template <int COUNT> __device__ inline void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> __device__ inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Keeps the compiler from moving a register's other uses across the calls above.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class T, int N> __device__ inline void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) pin(values[i]);
}
#endif

// Dependent launch: the next kernel may start while this one runs, and waits before it touches our results.

__device__ inline void release_next_kernel() {
#if DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void await_previous_kernel() {
#if DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Says whether a graph's loop runs again. The driver supplies the function when it loads the kernel.
extern "C" __device__ void cudaGraphSetConditional(uint64_t condition, uint32_t value);
__device__ inline void set_graph_condition(uint64_t condition, bool value) { cudaGraphSetConditional(condition, value); }

// Barriers.

// Among the block's first THREADS threads.
template <int THREADS> __device__ inline void sync_first() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

__device__ inline void barrier_init(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

__device__ inline void barrier_arrive(uint64_t* barrier) {
  asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier)) : "memory");
}

__device__ inline void barrier_wait(uint64_t* barrier, int parity) {
  asm volatile("{.reg .pred done; AGAIN: mbarrier."
#if TMA
               "try_wait"
#else
               "test_wait"
#endif
               ".parity.shared.b64 done, [%0], %1; @!done bra AGAIN;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Orders this thread's writes to shared memory before the TMA's.
__device__ inline void fence_async_proxy() {
#if TMA
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Copies from global to shared memory.

// Writes zeros unless `valid`. THROUGH_L1 is much faster when every SM reads the same few lines.
template <bool THROUGH_L1 = false> __device__ inline void copy_16(void* to, const void* from, bool valid) {
  if (THROUGH_L1) asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

__device__ inline void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most the latest PENDING of this thread's groups are unfinished.
template <int PENDING> __device__ inline void await_copy_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#if TMA
// True in one lane. Unlike a test of the lane's id, it lets the compiler keep a copy's operands in uniform registers.
__device__ inline bool elect_lane() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

__device__ inline void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

__device__ inline void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// At the barrier's twin in that block of the cluster.
__device__ inline void barrier_arrive_in_block(uint64_t* barrier, int block) {
  asm volatile("{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin];}"
               ::"r"(shared_address(barrier)), "r"(block) : "memory");
}

__device__ inline void barrier_expect(uint64_t* barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// For data that a step reads once, which should not push activations out of L2.
__device__ inline uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Into L2.
__device__ inline void prefetch_bulk(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from), "r"(bytes), "l"(evict_first()) : "memory");
}

__device__ inline void copy_bulk(void* to, const void* from, uint32_t bytes, uint64_t* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(evict_first())
               : "memory");
}

// With `once`, as for evict_first.
__device__ inline void tma_load(void* to, const TensorMap* map, int column, int row, uint64_t* barrier, bool once) {
#define TMA_LOAD "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(shared_address(to)), "l"(map), "r"(column), "r"(row), "r"(shared_address(barrier))
  if (once) asm volatile(TMA_LOAD ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::OPERANDS, "l"(evict_first()) : "memory");
  else asm volatile(TMA_LOAD " [%0], [%1, {%2, %3}], [%4];" ::OPERANDS : "memory");
}

// To the same place, and barrier, in each of the cluster's blocks.
template <int BLOCKS> __device__ inline void tma_load_multicast(void* to, const TensorMap* map, int column, int row, uint64_t* barrier) {
  asm volatile(TMA_LOAD ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::OPERANDS, "h"(uint16_t((1 << BLOCKS) - 1)) : "memory");
}
#endif

__device__ inline void barrier_arrive_after_copies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}
