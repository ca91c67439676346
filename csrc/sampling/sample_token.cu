// sample_token: draws each row's token, appends it to the slot, and reports its logprobs. Nothing is sorted.
//
// Top-k, top-p and min-p each keep the logits above some floor, so the draw is the best score above that floor.
// Top-p's floor is never found: a candidate is accepted if the weight above it is under top_p, and otherwise the
// next candidate is the best one above it. Passes skip every vocabulary chunk whose peak is under their floor.
// Launch:  one block for each row, and in it a thread for each vocabulary chunk.
// Order:   float sums run in a fixed order; the only atomics count integers.
#include "sampling/sampling.cuh"

struct Args {
  Logits logits;
  const VocabChunk* chunks;
  Result* results;
  int* alternates;
  float* gaps;
  int purpose;
};

constexpr int THREADS = 1024;

__device__ Candidate best_of_block(Candidate candidate) {
  __shared__ float scores[32];
  __shared__ int ids[32];
  candidate = candidate.best_of_warp();
  __syncthreads();
  if (lane_id() == 0) scores[threadIdx.x / 32] = candidate.score, ids[threadIdx.x / 32] = candidate.id;
  __syncthreads();
  return Candidate{scores[lane_id()], ids[lane_id()]}.best_of_warp();
}

// Integers that are ordered as the floats are.
__device__ uint32_t ordered(float value) { return __float_as_uint(value) ^ (__float_as_int(value) >> 31 | 0x80000000); }
__device__ float from_ordered(uint32_t key) { return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000)); }

// One row of logits, searched by the whole block.
struct Search {
  const float* row;
  const float* chunk_peaks;
  int chunks, limit;

  template <class Visit> __device__ void each_from(float floor, Visit visit) const {
    for (int chunk = threadIdx.x / 32; chunk < chunks; chunk += THREADS / 32) {
      if (chunk_peaks[chunk] < floor) continue;
      float values[PER_LANE];
      load_chunk(row, chunk, limit, values);
#pragma unroll
      for (int i = 0; i < PER_LANE; i++)
        if (values[i] >= floor && values[i] > -INFINITE) visit(values[i], id_in_chunk(chunk, i));
    }
  }

  // At least k logits reach the k-th highest peak.
  __device__ float floor_under_top(int k) const {
    Candidate bound;
    if (threadIdx.x < chunks) {
      int reaching = 0;
      for (int chunk = 0; chunk < chunks; chunk++) reaching += chunk_peaks[chunk] >= chunk_peaks[threadIdx.x];
      if (reaching >= k) bound.score = chunk_peaks[threadIdx.x];
    }
    return best_of_block(bound).score;
  }

  // Finds the k-th highest logit a byte at a time, from the top.
  __device__ float kth_highest(int k) const {
    __shared__ int counts[256], chosen_byte, chosen_above;
    const float floor = floor_under_top(k);
    uint32_t key = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
      if (threadIdx.x < 256) counts[threadIdx.x] = 0;
      __syncthreads();
      each_from(floor, [&](float value, int) {
        const uint32_t digit = (ordered(value) ^ key) >> shift;
        if (digit < 256) atomicAdd(counts + digit, 1);
      });
      __syncthreads();
      if (threadIdx.x < 256) {
        int above = 0;
        for (int byte = threadIdx.x + 1; byte < 256; byte++) above += counts[byte];
        if (above < k && (threadIdx.x == 0 || above + counts[threadIdx.x] >= k)) chosen_byte = threadIdx.x, chosen_above = above;
      }
      __syncthreads();
      key |= uint32_t(chosen_byte) << shift, k -= chosen_above;
    }
    return key ? from_ordered(key) : -INFINITE;  // A mask may leave fewer than k.
  }

  __device__ float weight_from(float floor, const Draw& draw, float peak) const {
    float total = 0;
    each_from(floor, [&](float value, int) { total += draw.weight(value, peak); });
    return block_sum(total);
  }

  __device__ int best_from(float floor, const Draw& draw) const {
    Candidate best;
    each_from(floor, [&](float value, int id) { best.consider(draw.candidate(value, id)); });
    return best_of_block(best).id;
  }
};

__device__ int draw_token(const Search& search, const VocabChunk& chunk, const Slot& sampling, const Draw& draw) {
  int id = best_of_block(chunk.best).id;
  const bool top_k = sampling.top_k > 0 && sampling.top_k < search.limit;
  if (draw.is_greedy() || !(top_k || sampling.top_p < 1 || sampling.min_p > 0)) return id;

  const float peak = best_of_block({chunk.peak}).score, top_k_floor = top_k ? search.kth_highest(sampling.top_k) : -INFINITE;
  const float floor = fmaxf(top_k_floor, peak + sampling.temperature * logf(sampling.min_p));
  if (search.row[id] < floor) id = search.best_from(floor, draw);
  if (sampling.top_p >= 1) return id;

  const float total = top_k ? search.weight_from(top_k_floor, draw, peak) : block_sum(chunk.total * draw.weight(chunk.peak, peak));
  while (search.row[id] < peak) {
    const float just_above = nextafterf(search.row[id], INFINITE);
    if (search.weight_from(just_above, draw, peak) < sampling.top_p * total) break;
    id = search.best_from(just_above, draw);
  }
  return id;
}

__device__ void list_likeliest(const Search& search, int count, float log_total, Result& result) {
  const float floor = search.floor_under_top(count);
  Candidate previous = {INFINITE, -1};
  for (int i = 0; i < count; i++) {
    Candidate best;
    search.each_from(floor, [&](float value, int id) {
      if (previous.beats({value, id})) best.consider({value, id});
    });
    previous = best_of_block(best);
    if (threadIdx.x == 0) result.top[i] = {previous.score - log_total, previous.id};
  }
}

__device__ Candidate scored(const Search& search, const Draw& draw, int id) {
  return draw.is_greedy() ? Candidate{search.row[id], id} : draw.candidate(search.row[id], id);
}

// The best score after `first`'s, whatever the filters would say of it.
__device__ Candidate runner_up(const Search& search, const VocabChunk& chunk, const Draw& draw, int first) {
  Candidate best = threadIdx.x == first / VOCAB_CHUNK ? Candidate{} : chunk.best;
  if (const int id = first / VOCAB_CHUNK * VOCAB_CHUNK + threadIdx.x; threadIdx.x < VOCAB_CHUNK && id < search.limit && id != first)
    best.consider(scored(search, draw, id));
  return best_of_block(best);
}

KERNEL(sample_token, THREADS, 1) {
  __shared__ float peaks[THREADS], listed_peaks[THREADS];
  const Logits& logits = args.logits;
  const int chunks = ceil_div(logits.vocab_size, VOCAB_CHUNK), token_index = token_of_row(logits, blockIdx.x);
  if (token_index < 0) return await_previous_kernel();
  const Token token = logits.tokens[token_index];
  const Slot sampling = logits.slots[token.slot];
  await_previous_kernel();
  const VocabChunk chunk = threadIdx.x < chunks ? args.chunks[blockIdx.x * chunks + threadIdx.x] : VocabChunk{-INFINITE, 0, -INFINITE, -INFINITE};
  const float* raw = logits.raw + int64_t(blockIdx.x) * logits.stride;
  const float* adjusted = is_adjusted(logits, sampling) ? logits.adjusted + int64_t(blockIdx.x) * logits.stride : raw;
  int& next = logits.history[int64_t(token.slot) * logits.history_stride + token.position + 1];
  Result& result = args.results[blockIdx.x];
  peaks[threadIdx.x] = chunk.peak, listed_peaks[threadIdx.x] = chunk.listed_peak;

  const float raw_peak = best_of_block({chunk.raw_peak}).score;
  const float log_total = raw_peak + logf(block_sum(chunk.raw_total * __expf(chunk.raw_peak - raw_peak)));
  // Logits so large that a score overflows count as not finite too.
  const bool finite = fabsf(log_total) < INFINITE && fabsf(best_of_block(chunk.best).score) < INFINITE;
  int id = sampling.score ? next : 0;
  const Search search = {adjusted, peaks, chunks, logits.token_limit};
  const Draw draw(sampling, token.position);
  if (finite && !sampling.score) id = draw_token(search, chunk, sampling, draw);
  if (args.purpose == DRAFT) {
    const Candidate alternate = finite ? runner_up(search, chunk, draw, id) : Candidate{0, 0};
    if (threadIdx.x > 0) return;
    const int at = token.slot * ALTERNATES + (token.position + 1) % ALTERNATES;
    const float gap = fabsf(scored(search, draw, id).score - alternate.score) * (draw.is_greedy() ? 1 : sampling.temperature);
    next = id, args.alternates[at] = min(alternate.id, search.limit - 1), args.gaps[at] = finite ? gap : 0;
    return;
  }
  if (finite && sampling.top_logprobs > 0)
    list_likeliest({raw, listed_peaks, chunks, logits.token_limit}, sampling.top_logprobs, log_total, result);
  if (threadIdx.x == 0) {
    if (!sampling.score && args.purpose == PLAIN) next = id;
    result.id = finite ? id : -1, result.logprob = raw[id] - log_total;
  }
}
