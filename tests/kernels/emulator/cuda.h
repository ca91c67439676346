// CUDA's built-ins on a CPU. Keep no state here: a kernel's static data is poisoned before each block.
#pragma once
#include "runtime.h"

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __cluster_dims__(...)

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };

#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define blockDim emulator::block_size()
#define gridDim emulator::grid_size()

static void __syncthreads() { emulator::sync_threads(0, blockDim.x); }
static void __syncwarp() { emulator::sync_warp(); }
static void __threadfence() {}
static void __trap() { emulator::fail("trap"); }
template <class T> static T __shfl_sync(uint32_t, T value, int lane) { return emulator::exchange(value)[lane]; }
template <class T> static T __shfl_xor_sync(uint32_t, T value, int bits) { return emulator::exchange(value)[threadIdx.x % 32 ^ bits]; }
template <class T> static T __shfl_up_sync(uint32_t, T value, int by) { return __shfl_sync(0, value, threadIdx.x % 32 - (threadIdx.x % 32 < by ? 0 : by)); }
template <class T> static T __shfl_down_sync(uint32_t, T value, int by) { return __shfl_sync(0, value, threadIdx.x % 32 + (threadIdx.x % 32 + by > 31 ? 0 : by)); }
static uint32_t __ballot_sync(uint32_t, bool value) {
  const bool* all = emulator::exchange(value);
  uint32_t bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= uint32_t(all[lane]) << lane;
  return bits;
}
static bool __all_sync(uint32_t lanes, bool value) { return !__ballot_sync(lanes, !value); }
static bool __any_sync(uint32_t lanes, bool value) { return __ballot_sync(lanes, value); }

template <class T> static constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> static constexpr T max(T a, T b) { return a < b ? b : a; }
template <class T, class Fold> static T fold_lanes(T value, Fold fold) {
  const T* all = emulator::exchange(value);
  value = all[0];
  for (int lane = 1; lane < 32; lane++) value = fold(value, all[lane]);
  return value;
}
template <class T> static T __reduce_max_sync(uint32_t, T value) { return fold_lanes(value, max<T>); }
template <class T> static T __reduce_min_sync(uint32_t, T value) { return fold_lanes(value, min<T>); }
template <class T> static T __reduce_add_sync(uint32_t, T value) { return fold_lanes(value, [](T a, T b) { return a + b; }); }
static int atomicAdd(int* address, int value) { return (*address += value) - value; }
static void atomicAdd(uint64_t* address, uint64_t value) { *address += value; }
static void atomicMax(int* address, int value) { *address = max(*address, value); }
static int atomicOr(int* address, int value) { return *address |= value; }

// <math.h> is slow to compile.
extern "C" float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), powf(float, float),
    sqrtf(float), tanhf(float), erff(float), sinf(float), cosf(float), fabsf(float), fmaxf(float, float), fminf(float, float),
    fmaf(float, float, float), floorf(float), ceilf(float), rintf(float), copysignf(float, float), ldexpf(float, int),
    nextafterf(float, float);
static int __popc(uint32_t bits) { return __builtin_popcount(bits); }
static int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
static int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }
static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
static uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
static int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
static float __fmul_rn(float a, float b) { return a * b; }
static float __fadd_rn(float a, float b) { return a + b; }
static float __fdividef(float a, float b) { return a / b; }
static float __fdiv_rn(float a, float b) { return a / b; }
static uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}
static float rsqrtf(float value) { return 1 / sqrtf(value); }
#define __expf expf
#define __logf logf

static uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; i++) result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
