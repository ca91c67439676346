// unpack_weights: writes packed tiles as row-major elements, the very values that vector_product multiplies.
//
// Shapes:  out [tiles * 16, spans * SPAN].
// Launch:  a warp for each span of each tile.
#include "decoders.cuh"

struct Args {
  const uint8_t* weights;
  Element* out;
  int tiles;
  int spans;
};

KERNEL(unpack_weights, 256, 4) {
  await_previous_kernel();
  const int index = blockIdx.x * 8 + warp_id(), tile = index / args.spans, span = index % args.spans;
  if (tile >= args.tiles) return;
  const int64_t width = args.spans * Decoder::SPAN;
  Element* out = args.out + (tile * TILE_ROWS + lane_id() / 4) * width + span * Decoder::SPAN + lane_id() % 4 * 8;
  Operands a[CHUNKS];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++)
    Decoder::decode(args.weights + int64_t(index) * Decoder::SPAN_BYTES, 0, chunk, a[chunk]);
#pragma unroll
  for (int half = 0; half < 2; half++)
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      Elements<8> row;
#pragma unroll
      for (int i = 0; i < 4; i++)
        row.pairs[i] = multiply_pair(a[chunk][i / 2][i % 2 * 2 + half], pack(Decoder::RESTORE, Decoder::RESTORE));
      row.store(out + 8 * half * width + chunk * CHUNK);
    }
}
