// lora_a: the first half of LoRA for up to 32 tokens, each with its own adapter. epilogue.cuh adds the second.
//
// Shapes:  x [tokens, columns], columns % 8 == 0.
// Launch:  blocks take items in turn: one row of `a` for one token.
// Order:   thread i sums vec8s i, i + 512, ..., then block_sum. It depends on the columns alone.
#include "matmul/lora.cuh"

struct Args {
  LoraPool lora;
  const Element* x;
  int tokens;
  int columns;
  int rows;
};

constexpr int THREADS = 512, IN_FLIGHT = 4;

SMALL_KERNEL(lora_a, THREADS) {
  const LoraPool& lora = args.lora;
  if (RELEASES) release_next_kernel();
  // A lane keeps one token's adapter. Its weights are fetched into L2 while the previous kernel still runs.
  const Adapter own = Adapter::of(lora, lane_id(), lane_id() < args.tokens);
  int largest_rank = 0;
  for (int token = 0, previous = -1; token < args.tokens; token++) {
    const int64_t adapter = own.of_lane(token).index;
    const int rank = own.of_lane(token).rank, sectors = ceil_div(rank, 16);
    if (adapter == previous || rank == 0) continue;
    previous = adapter, largest_rank = max(largest_rank, rank);
    for (int at = 16 * thread_in_grid(); at < rank * args.columns; at += 16 * threads_in_grid())
      prefetch(lora.a + adapter * lora.width * args.columns + at);
    for (int i = thread_in_grid(); i < args.rows * sectors; i += threads_in_grid())
      prefetch(lora.b + int64_t(i / sectors) * lora.b_stride + adapter * lora.width + i % sectors * 16);
  }
  await_previous_kernel();

  for (int item = blockIdx.x; item < largest_rank * args.tokens; item += gridDim.x) {
    const int row = item / args.tokens, token = item % args.tokens;
    const int64_t adapter = own.of_lane(token).index;
    if (row >= own.of_lane(token).rank) continue;
    const Element* a = lora.a + (adapter * lora.width + row) * args.columns;
    float sum = 0;
    for (int base = 8 * threadIdx.x; base < args.columns; base += IN_FLIGHT * 8 * THREADS) {
      Elements<8> weights[IN_FLIGHT] = {}, x[IN_FLIGHT] = {};
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++)
        if (const int at = base + i * 8 * THREADS; at < args.columns)
          weights[i] = Elements<8>::load(a + at), x[i] = Elements<8>::load(args.x + token * args.columns + at);
#pragma unroll
      for (int i = 0; i < 8 * IN_FLIGHT; i++) sum = fmaf(weights[i / 8][i % 8], x[i / 8][i % 8], sum);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) lora.middle[token * lora.width + row] = sum;
  }
}
