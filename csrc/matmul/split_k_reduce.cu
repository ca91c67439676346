// split_k_reduce: adds a matmul's partial sums and makes its outputs. See epilogue.cuh.
//
// Shapes:  partials [splits, tokens, width], at most SPLITS of them; width % 8 == 0.
// Launch:  a warp keeps to one token, and takes runs of its rows in turn.
// Order:   splits ascend.
#include "matmul/epilogue.cuh"

struct Args {
  Outputs outputs;
  const float* partials;
  int splits;
  int width;
};

constexpr int ROWS = SPLITS == 1 ? 8 : 4;  // Of each thread.

SMALL_KERNEL(split_k_reduce, 384) {
  if (RELEASES) release_next_kernel();
  const Outputs& outputs = args.outputs;
  const int warps = threads_in_grid() / 32, warp = blockIdx.x * (blockDim.x / 32) + warp_id();
  const int token = warp % outputs.tokens, stride = 32 * ROWS * ceil_div(warps - token, outputs.tokens);
  int first_row = warp / outputs.tokens * 32 * ROWS;
  Output<ROWS> output(outputs, token, first_row + ROWS * lane_id(), true);
  const Adapter adapter = Adapter::of(outputs.lora, token, LORA);
  await_previous_kernel();
  for (float scale = 0; first_row < outputs.rows;) {
    Run<float, ROWS> parts[SPLITS] = {}, sum = {};
#pragma unroll
    for (int split = 0; split < SPLITS; split++)
      if (output.live && split < args.splits)
        parts[split] = Run<float, ROWS>::load(args.partials + int64_t(split * outputs.tokens + token) * args.width + output.row);
    output.read_inputs(outputs);
    if (first_row < stride) scale = token_scale(outputs.norm, token);
#pragma unroll
    for (int i = 0; i < ROWS * SPLITS; i++) sum[i % ROWS] += parts[i / ROWS][i % ROWS];
    output.write(outputs, sum, LORA && output.live ? apply_lora_b<ROWS>(outputs.lora, token, output.row, adapter) : Run<float, ROWS>{}, scale);
    first_row += stride;
    output = Output<ROWS>(outputs, token, first_row + ROWS * lane_id(), true);
  }
}
