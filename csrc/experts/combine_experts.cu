// combine_experts: weighs and adds each token's experts, and makes the block's outputs. See epilogue.cuh.
//
// Shapes:  results [tokens, SLOT_COUNT, width]; weights as in Router; addend [tokens, rows] or null.
// Launch:  warps take runs of one token's rows in turn.
// Order:   slots ascend, then the addend, in fp32.
#include "experts/routes.cuh"
#include "matmul/epilogue.cuh"

struct Args {
  Outputs outputs;
  const Element* results;
  const Element* addend;
  const float* weights;
  int width;
};

SMALL_KERNEL(combine_experts, 384) {
  if (RELEASES) release_next_kernel();
  const Outputs& outputs = args.outputs;
  const int runs = ceil_div(outputs.rows, 32 * THREAD_ROWS);
  const auto output_of = [&](int run) { return Output<THREAD_ROWS>(outputs, run / runs, (run % runs * 32 + lane_id()) * THREAD_ROWS, true); };
  int run = RELEASES && outputs.tokens <= 32 ? warp_id() * gridDim.x + blockIdx.x : blockIdx.x * (blockDim.x / 32) + warp_id();
  auto output = output_of(run);
  await_previous_kernel();
  for (; run < runs * outputs.tokens; output = output_of(run += threads_in_grid() / 32)) {
    Elements<THREAD_ROWS> terms[SLOT_COUNT + 1] = {};
    const float own_weight = args.weights[output.token * (SLOT_COUNT + 1) + min(lane_id(), SLOT_COUNT)];
    if (output.live) {
#pragma unroll
      for (int slot = 0; slot < SLOT_COUNT; slot++)
        terms[slot] = Elements<THREAD_ROWS>::load(args.results + int64_t(output.token * SLOT_COUNT + slot) * args.width + output.row);
      if (args.addend) terms[SLOT_COUNT] = Elements<THREAD_ROWS>::load(args.addend + output.token * outputs.rows + output.row);
    }
    output.read_inputs(outputs);
    Run<float, THREAD_ROWS> sum = {};
#pragma unroll
    for (int slot = 0; slot <= SLOT_COUNT; slot++) {
      const float weight = __shfl_sync(ALL_LANES, own_weight, slot);
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; i++) sum[i] = add_weighted(sum[i], weight, terms[slot][i]);
    }
    output.write(outputs, sum, {}, 1);
  }
}
