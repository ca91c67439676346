// CUDA's built-ins on a CPU. Blocks run one after another, and a block's threads are fibers that take turns.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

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
static struct { uint32_t x, y; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

static struct Fiber { ucontext_t start; jmp_buf resume; bool started, done; } fibers[1024];
static char stacks[1024][1 << 16];
static jmp_buf scheduler;
static std::function<void()> body;
static long progress;
static const char* fault;

struct Rendezvous { int arrived = 0, generation = 0; };
static Rendezvous warps[32], block_barriers[2];

static void yield() {
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void require(bool condition, const char* message) {
  if (!condition) fault = message, yield();
}

static void meet(Rendezvous& point, int threads) {
  const int generation = point.generation;
  progress++;
  if (++point.arrived == threads) point = {0, generation + 1};
  while (point.generation == generation) yield();
}

// Every lane's value.
template <class T> static const T* exchange(const T& value) {
  static T values[32][2][32];
  T* all = values[threadIdx.x / 32][warps[threadIdx.x / 32].generation % 2];
  all[threadIdx.x % 32] = value;
  meet(warps[threadIdx.x / 32], 32);
  return all;
}

static void enter() {
  body();
  fibers[threadIdx.x].done = true, progress++;
  yield();
}

[[gnu::noinline]] static void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  getcontext(&fiber.start);
  fiber.start.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
  makecontext(&fiber.start, enter, 0);
  setcontext(&fiber.start);
}

static void run_block() {
  for (Fiber& fiber : fibers) fiber.started = fiber.done = false;
  for (Rendezvous& point : warps) point = {};
  block_barriers[0] = block_barriers[1] = {};
  for (bool running = true; running && !fault;) {
    const long before = progress;
    running = false;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x && !fault; threadIdx.x++)
      if (!fibers[threadIdx.x].done) running = true, resume(fibers[threadIdx.x]);
    if (running && !fault && progress == before) fault = "deadlock";
  }
}

}  // namespace emulator

static void __syncthreads() { emulator::meet(emulator::block_barriers[0], blockDim.x); }
static void __syncwarp() { emulator::exchange(0); }
static void __threadfence() {}
static void __trap() { emulator::require(false, "trap"); }
template <class T> static T __shfl_sync(uint32_t, T value, int lane) { return emulator::exchange(value)[lane]; }
template <class T> static T __shfl_xor_sync(uint32_t, T value, int bits) { return emulator::exchange(value)[threadIdx.x % 32 ^ bits]; }
static bool __all_sync(uint32_t, bool value) {
  const bool* all = emulator::exchange(value);
  return std::all_of(all, all + 32, std::identity());
}
static int atomicAdd(int* address, int value) { return (*address += value) - value; }
static void atomicMax(int* address, int value) { *address = std::max(*address, value); }
static int atomicOr(int* address, int value) { return *address |= value; }

using std::max, std::min;
static float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
static uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
static int __float_as_int(float value) { return std::bit_cast<int>(value); }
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
