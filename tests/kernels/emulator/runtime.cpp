// Runs a kernel's blocks one after another, and a block's threads as fibers. It is compiled once, fully optimized.
//
// The schedule is the least kind that a GPU may pick: a warp runs until it is stuck before the next one starts, and
// the previous kernel ends only when the whole block is stuck. Kernels are compiled with -fsanitize=thread for its
// calls before each load and store, which end at the foot of this file and not in ThreadSanitizer.
#include "runtime.h"

#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <initializer_list>

namespace emulator {
namespace {

constexpr int MAX_THREADS = 1024, WARPS = MAX_THREADS / 32;

// All that a block may touch, besides its image and its arguments.
struct {
  alignas(64) char stacks[MAX_THREADS][65536 + 320];  // An odd size spreads them over the CPU's cache sets.
  alignas(64) char exchanged[WARPS][2][32 * EXCHANGE_BYTES];
  alignas(1024) uint8_t shared[232448];
} own;

struct Fiber {
  void* context[5];
  const uint32_t* watched;  // It sleeps while this word is `asleep`.
  uint32_t asleep;
  bool started;
} fibers[MAX_THREADS];

struct Rendezvous { uint32_t arrived, generation; } warps[WARPS], named_barriers[NAMED_BARRIERS];
struct Barrier { uint32_t phase : 1, arrivals : 12, pending : 12; int32_t bytes; };

Launch* launch;
Image image;
void (*kernel)(const void*);
void* scheduler[5];
Index block;
uint32_t thread, finished, previous_running;
const uint32_t ALWAYS = 0;
bool waited, released_early;
uintptr_t own_bytes;

// `noipa` makes callers assume that anything may change while they are switched out.
[[gnu::noipa, noreturn]] void jump(void** context) { __builtin_longjmp(context, 1); }

[[gnu::noipa]] void switch_to(void** to, void** from) {
  if (!__builtin_setjmp(from)) jump(to);
}

bool awake(const Fiber& fiber) { return !fiber.watched || (*fiber.watched & 1) != fiber.asleep; }

// Until the lowest bit of the word is no longer `bit`.
void sleep_while(const uint32_t* word, uint32_t bit) {
  if ((*word & 1) != bit) return;
  Fiber& self = fibers[thread];
  self.watched = word, self.asleep = bit;
  // Most often the next lane is awake, and the scheduler can be left out.
  const uint32_t next = thread / 32 * 32 + (thread + 1) % 32;
  if (next < launch->threads && fibers[next].started && awake(fibers[next])) switch_to(fibers[thread = next].context, self.context);
  else switch_to(scheduler, self.context);
  self.watched = nullptr;
}

// A fiber outlives its block, since making one takes system calls.
void live() {
  for (;;) {
    kernel(launch->args);
    finished++;
    sleep_while(&ALWAYS, 0);
  }
}

[[gnu::noipa]] void resume(uint32_t index) {
  Fiber& fiber = fibers[thread = index];
  if (fiber.started) return switch_to(fiber.context, scheduler);
  static ucontext_t start;
  fiber.started = true;
  getcontext(&start);
  start.uc_stack = {own.stacks[index], 0, sizeof own.stacks[0]};
  makecontext(&start, live, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Says whether any lane ran.
bool run_warp(uint32_t first) {
  bool ran = false;
  for (uint32_t lane = 0, idle = 0; idle < 32 && !launch->fault; lane = (lane + 1) % 32)
    if (first + lane < launch->threads && awake(fibers[first + lane])) resume(first + lane), ran = true, idle = 0;
    else idle++;
  return ran;
}

void run_block() {
  memset(own.shared, 0xff, launch->shared_bytes);  // NaN, in every format.
  memset(image.statics, 0xff, image.end - image.statics);
  memset(warps, 0, sizeof warps), memset(named_barriers, 0, sizeof named_barriers);
  for (uint32_t index = 0; index < launch->threads; index++) fibers[index].watched = nullptr;
  finished = 0, released_early = false, previous_running = launch->oldest_running < launch->number;
  while (finished < launch->threads && !launch->fault) {
    bool ran = false;
    for (uint32_t first = 0; first < launch->threads; first += 32) ran |= run_warp(first);
    if (ran) continue;
    if (!previous_running) launch->fault = "deadlock";
    previous_running = 0;
  }
  launch->releases_early &= released_early || previous_running;
}

// The last thread to arrive does `work` for all.
template <class Work> void meet(Rendezvous& point, uint32_t threads, Work work) {
  if (++point.arrived < threads) return sleep_while(&point.generation, point.generation & 1);
  work();
  point = {0, point.generation + 1};
}

template <class T> T* lanes() { return reinterpret_cast<T*>(own.exchanged[thread / 32][warps[thread / 32].generation % 2]); }

template <bool WRITE> [[gnu::noinline]] void check_global(uintptr_t address, size_t bytes) {
  const void* place = reinterpret_cast<const void*>(address);
  if (place >= image.begin && place < image.end) return;
  for (const Storage* storage = launch->storages; storage < launch->storages + launch->storage_count; storage++) {
    const uintptr_t offset = address - storage->begin;
    if (offset >= storage->bytes || offset + bytes > storage->bytes) continue;
    uint32_t* writers = storage->writers + offset;
    if (WRITE && previous_running) fail("a write before await_previous_kernel", place);
    if (WRITE) for (size_t i = 0; i < bytes; i++) writers[i] = launch->number;
    else if (previous_running)
      for (size_t i = 0; i < bytes; i++)
        if (writers[i] >= launch->oldest_running && writers[i] < launch->number)
          fail("a read of an earlier kernel's result before await_previous_kernel", place);
    return;
  }
  if (address - uintptr_t(own.shared) < 2 * sizeof own.shared) fail("an access past the block's shared memory");
  fail(WRITE ? "a write out of bounds" : "a read out of bounds", place);
}

template <bool WRITE> void check(const void* address, size_t bytes) {
  if (uintptr_t(address) - uintptr_t(&own) > own_bytes - bytes) check_global<WRITE>(uintptr_t(address), bytes);
}

// The 16 bytes at a column of a tile with rows of 128 bytes.
uint8_t* swizzled(const void* tile, int row, int byte) {
  const size_t at = static_cast<const uint8_t*>(tile) - own.shared + 128 * row + byte;
  require(at < launch->shared_bytes, "a tile lies outside shared memory");
  return own.shared + (at ^ (at >> 7 & 7) << 4);
}

float widen(Format format, uint16_t bits) {
  if (format == BF16) return __builtin_bit_cast(float, uint32_t(bits) << 16);
  if (format == FP16) return __builtin_bit_cast(_Float16, bits);
  return (bits & 127) == 127 ? NAN : 256 * float(__builtin_bit_cast(_Float16, uint16_t((bits & 128) << 8 | (bits & 127) << 7)));
}

struct Operands { float* c; const uint32_t *a, *b; };

template <Format FORMAT> void multiply_warp(const Operands* all, int columns, Operand left, Operand right) {
  constexpr int K = FORMAT == E4M3 ? 32 : 16;
  typedef float Column __attribute__((vector_size(64)));
  union Line { uint32_t words[8]; uint16_t elements[16]; uint8_t bytes[32]; } line;
  const auto value = [&](int k) { return widen(FORMAT, FORMAT == E4M3 ? line.bytes[k] : line.elements[k]); };
  const auto load = [&](const void* tile, int row) {
    for (int byte : {0, 16}) memcpy(line.bytes + byte, swizzled(tile, row, byte), 16);
  };
  Column a[K];
  for (int row = 0; row < 16; row++) {
    if (left.kind == Operand::TILE) load(left.data, thread % 128 / 32 * 16 + row);
    else for (int word = 0; word < 8; word++) line.words[word] = all[row % 8 * 4 + word % 4].a[row / 8 + word / 4 * 2];
    for (int k = 0; k < K; k++) a[k][row] = value(k);
  }
  for (int first = 0; first < columns; first += 8) {
    float b[8][K];
    if (right.kind == Operand::TRANSPOSED_TILE) {
      for (int k = 0; k < K; k++) {
        memcpy(line.bytes, swizzled(static_cast<const uint8_t*>(right.data) + first / 64 * 8192, k, first % 64 * 2), 16);
        for (int n = 0; n < 8; n++) b[n][k] = value(n);
      }
    } else {
      for (int n = 0; n < 8; n++) {
        if (right.kind == Operand::TILE) load(right.data, first + n);
        else for (int word = 0; word < 8; word++) line.words[word] = all[4 * n + word % 4].b[word / 4];
        for (int k = 0; k < K; k++) b[n][k] = value(k);
      }
    }
    Column c[8];
    const auto each = [&](auto visit) {
      for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) visit(all[lane].c[first / 2 + i], reinterpret_cast<float*>(c + lane % 4 * 2 + i % 2)[lane / 4 + i / 2 * 8]);
    };
    each([](float& fragment, float& sum) { sum = fragment; });
    for (int k = 0; k < K; k++)
      for (int n = 0; n < 8; n++) c[n] += a[k] * b[n][k];
    each([](float& fragment, float& sum) { fragment = sum; });
  }
}

}  // namespace

void run(Launch& next, void (*entry)(const void*), Image library) {
  launch = &next, kernel = entry, image = library;
  waited = false, next.releases_early = 1;
  if (next.threads > MAX_THREADS || next.shared_bytes > sizeof own.shared) next.fault = "the block is too large";
  own_bytes = uintptr_t(own.shared) + next.shared_bytes - uintptr_t(&own);
  for (block.y = 0; block.y < next.grid.y && !next.fault; block.y++)
    for (block.x = 0; block.x < next.grid.x && !next.fault; block.x++) next.block = block, run_block();
  if (next.fault) memset(fibers, 0, sizeof fibers);
  else if (next.oldest_running < next.number && !waited) next.fault = "no block calls await_previous_kernel";
}

void fail(const char* message, const void* address) {
  launch->fault = message, launch->address = uintptr_t(address), launch->thread = thread;
  jump(scheduler);
}

Index thread_index() { return {thread, 0}; }
Index block_index() { return block; }
Index block_size() { return {launch->threads, 1}; }
Index grid_size() { return launch->grid; }
uint8_t* shared_memory() { return own.shared; }

void sync_threads(int barrier, int threads) { meet(named_barriers[barrier], threads, [] {}); }
void sync_warp() { meet(warps[thread / 32], 32, [] {}); }

const void* exchange_bytes(const void* value, int bytes) {
  char* all = lanes<char>();
  check<false>(value, bytes);
  bytes == 4 ? memcpy(all + thread % 32 * 4, value, 4) : memcpy(all + thread % 32 * bytes, value, bytes);
  sync_warp();
  return all;
}

void release_next_kernel() { released_early |= previous_running; }
void await_previous_kernel() { waited = true, sleep_while(&previous_running, 1); }
void copy_unchecked(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }

uint64_t nanoseconds() {
  static uint64_t now;
  return now += 1000000;
}

void barrier_init(uint64_t* word, uint32_t arrivals) { *reinterpret_cast<Barrier*>(word) = {0, arrivals, arrivals, 0}; }

void barrier_update(uint64_t* word, int arrivals, int bytes) {
  Barrier& barrier = *reinterpret_cast<Barrier*>(word);
  require(barrier.pending >= arrivals, "too many arrivals at a barrier");
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (barrier.pending == 0 && barrier.bytes == 0) barrier.pending = barrier.arrivals, barrier.phase ^= 1;
}

void barrier_wait(uint64_t* word, int parity) {
  sleep_while(reinterpret_cast<uint32_t*>(word), parity);
  sync_warp();  // A warp's lanes see a phase together.
}

void copy_bytes(void* to, const void* from, int bytes, bool valid) {
  require((uintptr_t(to) | uintptr_t(from) | bytes) % 16 == 0, "a copy is not aligned");
  check<true>(to, bytes);
  if (valid) check<false>(from, bytes);
  valid ? memcpy(to, from, bytes) : memset(to, 0, bytes);
}

void copy_tile(uint8_t* to, const TensorMap* map, int column, int first_row, uint64_t* barrier) {
  const int64_t strip = map->strip_bytes;
  require(strip ? (to - own.shared) % 128 == 0 : (to - own.shared) % 1024 == 0 && column % 8 == 0, "a tile is not aligned");
  for (int row = 0; row < map->tile_rows; row++) {
    const uint16_t* values = map->values + (first_row + row) * map->columns;
    const bool valid = first_row + row >= 0 && first_row + row < map->rows;
    if (strip) copy_bytes(to + row * strip, values + 4 * column, strip, valid);
    else for (int at = column; at < column + 64; at += 8)
      copy_bytes(swizzled(to, row, 2 * (at - column)), values + at, 16, valid && at >= 0 && at < map->columns);
  }
  barrier_update(barrier, 0, -(strip ? strip : 128) * map->tile_rows);
}

void multiply(float* c, int columns, Format format, Operand a, Operand b) {
  Operands* all = lanes<Operands>();
  all[thread % 32] = {c, static_cast<const uint32_t*>(a.data), static_cast<const uint32_t*>(b.data)};
  meet(warps[thread / 32], 32, [&] {
    (format == BF16 ? multiply_warp<BF16> : format == FP16 ? multiply_warp<FP16> : multiply_warp<E4M3>)(all, columns, a, b);
  });
}

void load_matrices(uint32_t* fragments, const void* row, bool transposed) {
  require(uintptr_t(row) % 16 == 0, "a matrix row is not aligned");
  const auto* rows = static_cast<const uint16_t(*)[8]>(exchange_bytes(row, 16));
  const int g = thread % 32 / 4, t = thread % 4;
  for (int i = 0; i < 4; i++, rows += 8)
    fragments[i] = transposed ? rows[2 * t][g] | rows[2 * t + 1][g] << 16 : rows[g][2 * t] | rows[g][2 * t + 1] << 16;
}

#define CHECKS(bytes) \
  void __tsan_read##bytes(const void* address) { check<false>(address, bytes); } \
  void __tsan_write##bytes(const void* address) { check<true>(address, bytes); }

extern "C" {
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __tsan_read_range(const void* address, size_t bytes) { check<false>(address, bytes); }
void __tsan_write_range(const void* address, size_t bytes) { check<true>(address, bytes); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1_abort(void*, const void* address) { fail("a misaligned access", address); }
}

}  // namespace emulator
