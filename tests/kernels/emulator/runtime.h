// What kernels call in runtime.cpp. It includes no C++ library header: those take longer to compile than a kernel.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace emulator {

struct Index { uint32_t x, y; };

// The storage of a tensor among the arguments. `writers` has, for each byte, the last launch that wrote it.
struct Storage { uintptr_t begin, bytes; uint32_t* writers; };

// As in launcher.py.
struct Launch {
  const void* args;
  Storage* storages;
  uint32_t args_bytes, storage_count;
  Index grid;
  uint32_t threads, shared_bytes;
  uint32_t number;          // Launches count from 1.
  uint32_t oldest_running;  // The launches from this one on have not ended when a block starts.
  uint32_t releases_early;  // Result: every block lets the next kernel start before it waits itself.
  const char* fault;        // Result, with the place of the fault.
  uintptr_t address;
  Index block;
  uint32_t thread;
};

// A kernel's library: its whole image, whose last part holds its __shared__ variables.
struct Image { char *begin, *statics, *end; };

void run(Launch& launch, void (*kernel)(const void* args), Image image);
[[noreturn, gnu::cold]] void fail(const char* message, const void* address = nullptr);
inline void require(bool condition, const char* message) {
  if (!condition) fail(message);
}

// A thread always gets the same answers.
[[gnu::const]] Index thread_index(), block_index(), block_size(), grid_size();
[[gnu::const]] uint8_t* shared_memory();

constexpr int NAMED_BARRIERS = 16, EXCHANGE_BYTES = 64;
void sync_threads(int barrier, int threads);
void sync_warp();
const void* exchange_bytes(const void* value, int bytes);
// Every lane's value.
template <class T> const T* exchange(const T& value) {
  static_assert(sizeof(T) <= EXCHANGE_BYTES);
  return static_cast<const T*>(exchange_bytes(&value, sizeof value));
}

void release_next_kernel();
void await_previous_kernel();
uint64_t nanoseconds();
void copy_unchecked(void* to, const void* from, size_t bytes);

void barrier_init(uint64_t* word, uint32_t arrivals);
void barrier_update(uint64_t* word, int arrivals, int bytes);
void barrier_wait(uint64_t* word, int parity);

struct alignas(64) TensorMap {
  const uint16_t* values;
  int64_t rows, columns, tile_rows, strip_bytes;
  uint8_t unused[88];
};
void copy_bytes(void* to, const void* from, int bytes, bool valid);
void copy_tile(uint8_t* to, const TensorMap* map, int column, int row, uint64_t* barrier);

enum Format { BF16, FP16, E4M3 };
// One operand of a tensor-core instruction: a lane's fragments, or a swizzled tile in shared memory.
struct Operand {
  const void* data;
  enum { FRAGMENTS, TILE, TRANSPOSED_TILE } kind;
};
// c[16, columns] += a b, for the warp, over 32 bytes of k. Each sum takes its terms in ascending k.
void multiply(float* c, int columns, Format format, Operand a, Operand b);
void load_matrices(uint32_t* fragments, const void* row, bool transposed);

}  // namespace emulator
