// Small helpers that several kernels share.
//
// A *vec8* is 16 bytes, 8 elements, that a thread moves at once.
//
// Each kernel is the function named after its file and takes one `Args`. The launcher reads that struct from the
// source to pass arguments by name, so it declares one field a line. Names in capitals that no file defines are set
// when a variant is compiled.
#pragma once
#include "common/ptx.cuh"

#define KERNEL(name, threads, blocks_per_sm) \
  extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) name(const __grid_constant__ Args args)

// One block an SM, in clusters of so many.
#define CLUSTER_KERNEL(name, threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, 1) __cluster_dims__(blocks, 1, 1) name(const __grid_constant__ Args args)

// For a kernel that must fit beside a matmul, whose 9 warps leave 224 registers a lane in a quarter of the SM.
#define SMALL_KERNEL(name, threads) \
  extern "C" __global__ void __maxnreg__(224 / (((threads) + 127) / 128) / 8 * 8) name(const __grid_constant__ Args args)

using Element = uint16_t;  // The bits of a bf16 or an fp16.

enum Epilogue { STORE, STORE_FLOAT, SILU, GELU, CLAMPED, ADD_NORM };

constexpr int TILE_ROWS = 16;
constexpr uint32_t ALL_LANES = 0xffffffff;
constexpr uint32_t NEGATIVE = 0x80008000;  // The sign bits of a pair of elements.
#define INFINITE __uint_as_float(0x7f800000)

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int least(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int most(int a, int b) { return a > b ? a : b; }

__device__ inline int lane_id() { return threadIdx.x % 32; }
__device__ inline int thread_in_grid() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline int threads_in_grid() { return gridDim.x * blockDim.x; }
// The shuffle tells the compiler that all lanes agree.
__device__ inline int warp_id() { return __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0); }

// Keeps a value in a register, where the compiler would work it out again in every turn of a loop.
__device__ inline int kept(int value) { return __shfl_sync(ALL_LANES, value, lane_id()); }

__device__ inline float to_float(Element value) { return unpack(value).x; }
__device__ inline Element to_element(float value) { return pack(value, 0); }
__device__ inline uint32_t multiply_pair(uint32_t a, uint32_t b) { return fma_pair(a, b, NEGATIVE); }
__host__ __device__ constexpr uint32_t power_of_two(int power) { return 0x10001u * (HALF ? (15 + power) << 10 : (127 + power) << 7); }

// N consecutive values, moved together.
template <class T, int N> struct alignas(least(16, sizeof(T) * N)) Run {
  T values[N];

  __device__ static Run load(const T* address) { return *reinterpret_cast<const Run*>(address); }
  __device__ void store(T* address) const { *reinterpret_cast<Run*>(address) = *this; }
  __device__ T& operator[](int i) { return values[i]; }
  __device__ T operator[](int i) const { return values[i]; }
};

// The same for elements that are kept in pairs.
template <int N> struct alignas(2 * N) Elements {
  uint32_t pairs[N / 2];

  __device__ static Elements from(const float (&values)[N]) {
    Elements packed;
#pragma unroll
    for (int i = 0; i < N / 2; i++) packed.pairs[i] = pack(values[2 * i], values[2 * i + 1]);
    return packed;
  }
  __device__ static Elements load(const void* address) { return *static_cast<const Elements*>(address); }
  // Those columns of a row, or zero for a negative one.
  __device__ static Elements gather(const Element* row, const int* columns) {
    const auto element = [&](int i) -> uint32_t { return columns[i] < 0 ? 0 : row[columns[i]]; };
    Elements gathered;
#pragma unroll
    for (int i = 0; i < N / 2; i++) gathered.pairs[i] = element(2 * i) | element(2 * i + 1) << 16;
    return gathered;
  }
  __device__ void store(void* address) const { *static_cast<Elements*>(address) = *this; }
  // As columns `first` on of a row, or where `inverse_perm` sends those columns for an act-order weight.
  __device__ void store_permuted(Element* row, int first, const int* inverse_perm) const {
    if (!inverse_perm) return store(row + first);
    int targets[N];
#pragma unroll
    for (int i = 0; i < N; i++) targets[i] = inverse_perm[first + i];
#pragma unroll
    for (int i = 0; i < N; i++) row[targets[i]] = pairs[i / 2] >> i % 2 * 16;
  }
  __device__ float operator[](int i) const { return i % 2 ? unpack(pairs[i / 2]).y : unpack(pairs[i / 2]).x; }
};

// Folds over the lanes that differ in bits FROM to below UPTO, in a fixed order; each of them gets the result.
template <int FROM = 1, int UPTO = 32> __device__ inline float warp_sum(float value) {
#pragma unroll
  for (int bit = FROM; bit < UPTO; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
  return value;
}

template <int FROM = 1, int UPTO = 32> __device__ inline float warp_max(float value) {
#pragma unroll
  for (int bit = FROM; bit < UPTO; bit *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}

// Lane i gets warp i's value, or zero past the block's last warp.
__device__ inline float across_warps(float value) {
  __shared__ float of_warp[32];
  __syncthreads();
  if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : 0;
}

__device__ inline float block_sum(float value) { return warp_sum(across_warps(warp_sum(value))); }
__device__ inline float block_max(float magnitude) { return warp_max(across_warps(warp_max(magnitude))); }

// The MLP's nonlinearity on the gate, times up.
__device__ inline float gated(float gate, float up, bool gelu) {
  const float slope = gelu ? 1.5957691216f * (gate + 0.044715f * gate * gate * gate) : gate;
  return gate * reciprocal_fast(1 + exp2_fast(slope * -1.4426950409f)) * up;
}
