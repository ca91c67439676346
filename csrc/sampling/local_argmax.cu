// local_argmax: applies any mask, bias, penalties and min_tokens, and sums up each vocabulary chunk for sample_token
// or shortlist_tokens.
//
// Penalties count the slot's tokens up to the row's position afresh, so they need no state of their own.
// Shapes:  chunks [rows, chunk_count]; biases [slots, bias_stride].
// Launch:  a warp for each vocabulary chunk; blockIdx.y is the row.
#include "sampling/sampling.cuh"

struct Bias {
  int id;
  float value;
};

struct Args {
  Logits logits;
  const Bias* biases;
  VocabChunk* chunks;
  int bias_stride;
  float softcap;  // Zero for none. It rewrites the raw logits.
};

constexpr int WARPS = 8, THREADS = 32 * WARPS, BLOCK_IDS = WARPS * VOCAB_CHUNK;
constexpr int IN_PROMPT = 1 << 30, TOO_EARLY = 1 << 29;  // Beside a count of occurrences in the output.

__device__ void apply_mask(const Logits& logits, int row, int chunk, float (&values)[PER_LANE]) {
  const uint32_t* mask = logits.masks + logits.mask_indices[row] * ceil_div(logits.token_limit, 32);
#pragma unroll
  for (int i = 0; i < PER_LANE; i++)
    if (const int id = id_in_chunk(chunk, i); id < logits.token_limit && !(mask[id / 32] >> id % 32 & 1)) values[i] = -INFINITE;
}

__device__ void adjust(const Args& args, const Token& token, const Slot& sampling, int chunk, float (&values)[PER_LANE]) {
  __shared__ float bias[BLOCK_IDS];
  __shared__ int seen[BLOCK_IDS];
  const int first_column = blockIdx.x * BLOCK_IDS, first_id = args.logits.first_id + first_column;
  for (int i = threadIdx.x; i < BLOCK_IDS; i += THREADS) bias[i] = 0, seen[i] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < sampling.bias_count; i += THREADS) {
    const Bias entry = args.biases[token.slot * args.bias_stride + i];
    if (uint32_t(entry.id - first_id) < BLOCK_IDS) bias[entry.id - first_id] = entry.value;
  }
  if (token.position + 1 - sampling.prompt_tokens < sampling.min_tokens)
    for (int i = threadIdx.x; i < sampling.early_stop_count; i += THREADS) {
      const uint32_t at = args.biases[token.slot * args.bias_stride + sampling.bias_count + i].id - first_id;
      if (at < BLOCK_IDS) atomicOr(seen + at, TOO_EARLY);
    }
  if (has_penalties(sampling)) {
    const int* history = args.logits.history + int64_t(token.slot) * args.logits.history_stride;
#pragma unroll 4
    for (int position = threadIdx.x; position <= token.position; position += THREADS) {
      const uint32_t at = (position < token.position ? history[position] : token.id) - first_id;
      if (at < BLOCK_IDS) position < sampling.prompt_tokens ? atomicOr(seen + at, IN_PROMPT) : atomicAdd(seen + at, 1);
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    const int id = id_in_chunk(chunk, i), marks = seen[id - first_column], repeats = marks & ~IN_PROMPT;
    float value = values[i] + bias[id - first_column];
    if (marks) value = value > 0 ? value / sampling.repetition_penalty : value * sampling.repetition_penalty;
    if (repeats) value -= sampling.presence_penalty + repeats * sampling.frequency_penalty;
    if (marks & TOO_EARLY) value = -INFINITE;
    values[i] = value;
    if (id < args.logits.vocab_size) args.logits.adjusted[int64_t(blockIdx.y) * args.logits.stride + id] = value;
  }
}

__device__ float peak_of(const float (&values)[PER_LANE]) {
  float peak = -INFINITE;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) peak = fmaxf(peak, values[i]);
  return warp_max(peak);
}

KERNEL(local_argmax, THREADS, 4) {
  release_next_kernel();
  const Logits& logits = args.logits;
  const int row = blockIdx.y, chunk = blockIdx.x * WARPS + warp_id();
  const int token_index = token_of_row(logits, row);
  if (token_index < 0) return await_previous_kernel();
  const Token token = logits.tokens[token_index];
  const Slot sampling = logits.slots[token.slot];
  await_previous_kernel();
  float values[PER_LANE];
  float* raw = logits.raw + int64_t(row) * logits.stride;
  load_chunk(raw, chunk, logits.vocab_size, values);
  if (args.softcap)
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
      if (id_in_chunk(chunk, i) < logits.vocab_size) raw[id_in_chunk(chunk, i)] = values[i] = args.softcap * tanhf(values[i] / args.softcap);

  VocabChunk summary = {peak_of(values)};
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    summary.raw_total += __expf(values[i] - summary.raw_peak);
    if (id_in_chunk(chunk, i) >= logits.token_limit) values[i] = -INFINITE;
  }
  summary.raw_total = warp_sum(summary.raw_total);
  summary.peak = summary.listed_peak = peak_of(values);
  if (is_adjusted(logits, sampling)) {
    if (logits.masks) apply_mask(logits, row, chunk, values);
    adjust(args, token, sampling, chunk, values);
    summary.peak = peak_of(values);
  }

  const Draw draw(sampling, token.position);
  if (draw.is_greedy()) {
#pragma unroll
    for (int i = PER_LANE - 1; i >= 0; i--)
      if (values[i] == summary.peak) summary.best = {values[i], logits.first_id + id_in_chunk(chunk, i)};
  } else {
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
      if (values[i] == -INFINITE) continue;
      summary.total += draw.weight(values[i], summary.peak);
      summary.best.consider(draw.candidate(values[i], logits.first_id + id_in_chunk(chunk, i)));
    }
  }
  summary.total = warp_sum(summary.total);
  summary.best = summary.best.best_of_warp();
  const int chunk_count = ceil_div(logits.vocab_size, VOCAB_CHUNK);
  if (lane_id() == 0 && chunk < chunk_count) args.chunks[row * chunk_count + chunk] = summary;
}
