// Follows the kernel's source. The linker defines these three, and the library has no zeroed data but __shared__.
extern "C" [[gnu::visibility("hidden")]] char __ehdr_start[], __bss_start[], _end[];

#define UNCHECKED __attribute__((no_sanitize("thread", "alignment")))

UNCHECKED static void enter(const void* args) { ENTRY(*static_cast<const Args*>(args)); }

extern "C" UNCHECKED void emulate(emulator::Launch& launch) {
  Args args;
  if (launch.args_bytes != sizeof args) return void(launch.fault = "the launcher's layout of Args is not the compiler's");
  emulator::copy_unchecked(&args, launch.args, sizeof args);
  launch.args = &args;
  emulator::run(launch, enter, {__ehdr_start, __bss_start, _end});
}
