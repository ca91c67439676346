#include SOURCE

// Returns what went wrong, if anything.
extern "C" const char* emulate(const void* packed, size_t size, uint32_t across, uint32_t down, uint32_t threads) {
  if (size != sizeof(Args)) return "the launcher's layout of Args is not the compiler's";
  static Args args;
  memcpy(&args, packed, size);
  emulator::body = [] { ENTRY(args); };
  emulator::fault = nullptr;
  gridDim = {across, down}, blockDim = {threads, 1};
  for (blockIdx.y = 0; blockIdx.y < down; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < across; blockIdx.x++) {
      memset(shared_memory, 0xff, sizeof shared_memory);  // NaN, in every format.
      emulator::run_block();
    }
  return emulator::fault;
}
