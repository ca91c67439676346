// activate: out = activation(gate) * up, for products that did not do it themselves.
//
// Shapes:  out [tokens, 8 * pieces]. Piece i of a token's gate and up is i * piece_stride elements into its row:
//          8 apart in separate tensors, 16 where the two are interleaved.
// Launch:  a thread for each piece; blockIdx.y is the token.
#include "common.cuh"

struct Args {
  const Element* gate;
  const Element* up;
  Element* out;
  int pieces;
  int piece_stride;
  int token_stride;
  int gelu;
};

KERNEL(activate, 256, 4) {
  release_next_kernel();
  await_previous_kernel();
  const int piece = blockIdx.x * 256 + threadIdx.x;
  if (piece >= args.pieces) return;
  const int64_t token = blockIdx.y, at = token * args.token_stride + piece * args.piece_stride;
  const auto gate = Elements<8>::load(args.gate + at), up = Elements<8>::load(args.up + at);
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; i++) values[i] = gated(gate[i], up[i], args.gelu);
  Elements<8>::from(values).store(args.out + 8 * (token * args.pieces + piece));
}
