// embed: out[t] = scale * the table's row for token t, or zeros where another rank holds that row.
//
// Shapes:  a table in any decoder's layout, from vocabulary row first_row; out [tokens, width]; width % 8 == 0.
// Launch:  one block for each token. It overlaps with neither neighbour, so it is a full barrier: later kernels may
//          read what begin_step wrote before they wait.
#include "matmul/decoders.cuh"
#include "common/step.cuh"

struct Args {
  Weights weights;
  const Token* tokens;
  Element* out;
  int first_row;
  int width;
  float scale;
};

KERNEL(embed, 512, 2) {
  const Weights& weights = args.weights;
  const int row = args.tokens[blockIdx.x].id - args.first_row;
  for (int at = 8 * threadIdx.x; at < args.width; at += 8 * blockDim.x) {
    Elements<8> vec8 = {};
    if (row >= 0 && row < weights.rows) {
      KBlock k_block = stored_k_block(weights, row / TILE_ROWS, at / Decoder::BLOCK_K);
      k_block.g = row % 8;
      Operands a;
      Decoder::decode<false>(k_block, at % Decoder::BLOCK_K / CHUNK, a);
      const float factor = args.scale * (CODE == DENSE ? 1 : weights.row_scales[row]);
      vec8 = row % TILE_ROWS < 8 ? scaled_row(a, 0, factor) : scaled_row(a, 1, factor);
    }
    vec8.store(args.out + int64_t(blockIdx.x) * args.width + at);
  }
}
