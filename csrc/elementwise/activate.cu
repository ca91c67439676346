// activate: out = activation(gate) * up, for matmuls that did not do it themselves.
//
// Shapes:  out [tokens, 8 * vec8s]. Vec8 i of a token's gate and up is i * vec8_stride elements into its row:
//          8 apart in separate tensors, 16 where the two are interleaved.
// Launch:  threads take vec8s in turn.
#include "common/common.cuh"

struct Args {
  const Element* gate;
  const Element* up;
  Element* out;
  int tokens;
  int vec8s;
  int vec8_stride;
  int gate_stride;
  int b_stride;
  int gelu;
};

KERNEL(activate, 256, 4) {
  if (RELEASES) release_next_kernel();
  await_previous_kernel();
  for (uint32_t index = thread_in_grid(); index < args.tokens * args.vec8s; index += threads_in_grid()) {
    const int64_t token = index / args.vec8s, at = index % args.vec8s * args.vec8_stride;
    const auto gate = Elements<8>::load(args.gate + token * args.gate_stride + at);
    const auto up = Elements<8>::load(args.up + token * args.b_stride + at);
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = gated(gate[i], up[i], args.gelu);
    Elements<8>::from(values).store(args.out + 8 * int64_t(index));
  }
}
