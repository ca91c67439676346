// unpack_weights: writes packed tiles as row-major elements, for cuBLAS.
//
// Shapes:  out [tiles * 16, k_blocks * BLOCK_K], from tile first_tile on.
// Launch:  a warp for each k-block of each tile.
#include "matmul/decoders.cuh"

struct Args {
  Weights weights;
  Element* out;
  int first_tile;
  int tiles;
};

KERNEL(unpack_weights, 256, 4) {
  await_previous_kernel();
  const Weights& weights = args.weights;
  const int index = blockIdx.x * 8 + warp_id(), tile = index / weights.k_blocks, k_block = index % weights.k_blocks;
  if (tile >= args.tiles) return;
  const KBlock stored = stored_k_block(weights, args.first_tile + tile, k_block);
  Operands a[CHUNKS];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) Decoder::decode<false>(stored, chunk, a[chunk]);
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int64_t row = tile * TILE_ROWS + stored.g + 8 * half;
    const float factor = weights.row_scales[args.first_tile * TILE_ROWS + row];
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++)
      scaled_row(a[chunk], half, factor).store(args.out + (row * weights.k_blocks + k_block) * Decoder::BLOCK_K + chunk * CHUNK + 8 * stored.t);
  }
}
