// delta_chunks: all of a prefill step's delta rule that does not depend on the matrix. See Chunks in delta_rule.cuh.
//
// A *chunk* is a segment's tokens between two multiples of DELTA_CHUNK_TOKENS, short of its last checkpoint. With S the
// matrix before a chunk, and d(i) the decay from there through token i, the chunk's updates and outputs are
//     U = M (V - d K S^T)    M[i, j] = d(i) / d(j) * ((I + beta * lower(K K^T))^-1 * beta)[i, j]
//     O = d Q S^T + P U      P[i, j] = d(i) / d(j) * q(i) . k(j), for j <= i
// Launch:  a block for each key head and each 32 tokens of the step. It takes the chunks that start among those.
#include "recurrent/delta_rule.cuh"

struct Args {
  DeltaRule rule;
  Chunks chunks;
  int token_count;
};

constexpr int WARPS = 4, TOKENS = DELTA_CHUNK_TOKENS, WARP_TOKENS = TOKENS / WARPS;

struct Shared {
  alignas(16) Element normalized[2][TOKENS][KEY_DIM + 8];  // Queries, then keys.
  alignas(16) float products[2][TOKENS][TOKENS + 4];       // Of each with the keys.
};

struct Chunk {
  int slot, first_token, first_position, count;
  int before;  // How many of the segment's tokens precede it, counted up to WINDOW.
};

__device__ bool is_in(const Args& args, int index, int slot) { return index >= 0 && index < args.token_count && args.rule.tokens[index].slot == slot; }

// Whether its segment goes on past the next checkpoint.
__device__ bool is_chunked(const Args& args, int index, int slot, int position) {
  return is_in(args, index + CHECKPOINT_TOKENS - position % CHECKPOINT_TOKENS, slot);
}

// The warp's tokens, for one part of a head's channels.
__device__ void convolve_part(const Args& args, const Chunk& chunk, int head, int part, int warp, Shared& shared) {
  const DeltaRule& rule = args.rule;
  const int first = warp * WARP_TOKENS, channel = part * KEY_DIM + 4 * lane_id(), key_head = key_head_of(rule, head);
  const int first_token = chunk.first_token - chunk.before, start = chunk.first_position - chunk.before;
  const Sequence sequence = chunk.before + first < WINDOW ? Sequence::of(rule, chunk.slot, head, first_token, start)
                                                          : Sequence{nullptr, nullptr, chunk.slot, head, key_head, first_token, start};
  const bool live = 4 * lane_id() < part_width(part);
  const Element* own = sequence.new_input(rule, chunk.first_position + first, channel);
  const int64_t stride = part_stride(rule, part);
  Elements<4> taps[TAPS] = {}, inputs[WINDOW + WARP_TOKENS] = {};
#pragma unroll
  for (int i = -WINDOW; i < WARP_TOKENS; i++) {
    const int position = chunk.first_position + first + i;
    if (live && first + i < chunk.count && position >= 0)
      inputs[WINDOW + i] = Elements<4>::load(i >= 0 || position >= start ? own + i * stride : sequence.old_inputs(position) + channel);
  }
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++)
    if (live) taps[tap] = Elements<4>::load(rule.taps + (head * TAPS + tap) * CHANNELS + channel);

  const int64_t token = chunk.first_token + first, width = part < 2 ? args.chunks.key_heads * 2 * KEY_DIM : rule.heads * VALUE_DIM;
  Element* to = (part < 2 ? args.chunks.queries_and_keys + (2 * key_head + part) * KEY_DIM : rule.out + head * VALUE_DIM) + token * width + 4 * lane_id();
#pragma unroll
  for (int i = 0; i < WARP_TOKENS; i++) {
    const Run<float, 4> x = convolve(taps, inputs + i);
    const float scale = part < 2 ? normalizer(x, part == 0) : 1;
    const Elements<4> rounded = Elements<4>::from({x[0] * scale, x[1] * scale, x[2] * scale, x[3] * scale});
    if (live && part < 2) (first + i < chunk.count ? rounded : Elements<4>{}).store(shared.normalized[part][first + i] + 4 * lane_id());
    if (live && first + i < chunk.count) rounded.store(to + i * width);
  }
}

// A warp has half the rows of one product.
__device__ void multiply_by_keys(int warp, Shared& shared) {
  const int lane = lane_id(), part = warp / 2, first_row = warp % 2 * 16;
  float sums[TOKENS / 8][4] = {};
#pragma unroll
  for (int column = 0; column < KEY_DIM; column += 16) {
    uint32_t a[4], b[4];
    load_matrices(a, shared.normalized[part][first_row + lane % 16] + column + lane / 16 * 8);
#pragma unroll
    for (int n = 0; n < TOKENS / 8; n += 2) {
      load_matrices(b, shared.normalized[1][8 * n + lane % 8 + lane / 16 * 8] + column + lane / 8 % 2 * 8);
      mma(sums[n], a, b[0], b[1]), mma(sums[n + 1], a, b[2], b[3]);
    }
  }
#pragma unroll
  for (int i = 0; i < TOKENS / 4; i++)
    Run<float, 2>{sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]}.store(shared.products[part][first_row + lane / 4 + i % 2 * 8] + i / 2 * 8 + lane % 4 * 2);
}

// Lane j has token j, and makes column j of M and of P. The inverse comes by forward substitution, in float32.
__device__ void mix(const Args& args, const Chunk& chunk, int head, const Shared& shared) {
  const DeltaRule& rule = args.rule;
  const int lane = lane_id();
  const bool live = lane < chunk.count;
  const int64_t token = chunk.first_token + lane;
  const float beta = live ? sigmoid(to_float(rule.betas[token * rule.beta_stride + head])) : 0;
  float total = live ? log2_decay(rule.decay_rates[head], to_float(rule.steps[token * rule.step_stride + head]) + rule.step_biases[head]) : 0;
  total = fmaxf(total, -150);  // Already a decay to zero. Less would cost the sums their precision.
#pragma unroll
  for (int apart = 1; apart < 32; apart *= 2) {
    const float earlier = __shfl_up_sync(ALL_LANES, total, apart);
    if (lane >= apart) total += earlier;
  }
  const float last = __shfl_sync(ALL_LANES, total, 31);
  if (live) Run<float, 4>{exp2_fast(total), exp2_fast(last - total), exp2_fast(last)}.store(args.chunks.decays + (token * rule.heads + head) * 4);

  Element* to = args.chunks.mixing + (token * rule.heads + head) * 2 * TOKENS;
  float column[TOKENS], updates[8], outputs[8];
#pragma unroll
  for (int i = 0; i < TOKENS; i++) {
    float sum = i == lane;
#pragma unroll
    for (int j = 0; j < i; j++) sum = fmaf(-shared.products[1][i][j], column[j], sum);
    column[i] = sum * __shfl_sync(ALL_LANES, beta, i);
    const float between = __shfl_sync(ALL_LANES, total, i) - total, decay = i >= lane ? exp2_fast(between) : 0;
    updates[i % 8] = decay * column[i], outputs[i % 8] = decay * shared.products[0][i][lane];
    if (live && i % 8 == 7) Elements<8>::from(updates).store(to + i - 7), Elements<8>::from(outputs).store(to + TOKENS + i - 7);
  }
}

KERNEL(delta_chunks, 32 * WARPS, 5) {
  __shared__ Shared shared;
  const DeltaRule& rule = args.rule;
  const int warp = warp_id(), lane = lane_id(), key_head = blockIdx.x, index = 32 * blockIdx.y + lane;
  const int first_head = max(0, key_head * rule.group - rule.skew), end_head = min(rule.heads, (key_head + 1) * rule.group - rule.skew);
  const int slot = index < args.token_count ? rule.tokens[index].slot : -1, position = slot < 0 ? 0 : rule.tokens[index].position;
  const bool starts = slot >= 0 && is_chunked(args, index, slot, position) && (position % TOKENS == 0 || !is_in(args, index - 1, slot));
  await_previous_kernel();
  for (uint32_t left = __ballot_sync(ALL_LANES, starts); left; left &= left - 1) {
    const int first = __ffs(left) - 1;
    Chunk chunk = {__shfl_sync(ALL_LANES, slot, first), index - lane + first, __shfl_sync(ALL_LANES, position, first)};
    const bool inside = chunk.first_position % TOKENS + lane < TOKENS && is_chunked(args, chunk.first_token + lane, chunk.slot, chunk.first_position + lane);
    chunk.count = __popc(__ballot_sync(ALL_LANES, inside));
    chunk.before = __popc(__ballot_sync(ALL_LANES, lane < WINDOW && is_in(args, chunk.first_token - 1 - lane, chunk.slot)));
#pragma unroll 1
    for (int i = 0; i < 2 + end_head - first_head; i++) convolve_part(args, chunk, first_head + max(0, i - 2), min(i, 2), warp, shared);
    __syncthreads();
    multiply_by_keys(warp, shared);
    __syncthreads();
    for (int head = first_head + warp; head < end_head; head += WARPS) mix(args, chunk, head, shared);
  }
}
