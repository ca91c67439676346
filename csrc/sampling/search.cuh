// Searches one row of logits with a whole block, which has a thread for each vocabulary chunk. Nothing is sorted.
#pragma once
#include "sampling/sampling.cuh"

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

// The k-th highest of `count` values, or minus infinity if there are fewer.
template <class Value> __device__ float kth_highest_of(int count, int k, Value value) {
  Candidate bound;
  for (int mine = threadIdx.x; mine < count; mine += THREADS) {
    int reaching = 0;
    for (int other = 0; other < count; other++) reaching += value(other) >= value(mine);
    if (reaching >= k) bound.score = fmaxf(bound.score, value(mine));
  }
  return best_of_block(bound).score;
}

struct Search {
  const float* row;
  const float* chunk_peaks;
  int chunks, limit, first_id;

  __device__ float operator[](int id) const { return row[id - first_id]; }

  template <class Visit> __device__ void each_from(float floor, Visit visit) const {
    for (int chunk = threadIdx.x / 32; chunk < chunks; chunk += THREADS / 32) {
      if (chunk_peaks[chunk] < floor) continue;
      float values[PER_LANE];
      load_chunk(row, chunk, limit, values);
#pragma unroll
      for (int i = 0; i < PER_LANE; i++)
        if (values[i] >= floor && values[i] > -INFINITE) visit(values[i], first_id + id_in_chunk(chunk, i));
    }
  }

  // At least k logits reach the k-th highest peak.
  __device__ float floor_under_top(int k) const {
    return kth_highest_of(chunks, k, [&](int chunk) { return chunk_peaks[chunk]; });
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

// This thread's chunk of its block's row.
__device__ VocabChunk chunk_of_thread(const Logits& logits, const VocabChunk* chunks) {
  const int count = ceil_div(logits.vocab_size, VOCAB_CHUNK);
  return threadIdx.x < count ? chunks[blockIdx.x * count + threadIdx.x] : VocabChunk{-INFINITE, 0, -INFINITE, -INFINITE};
}

// `peaks` is shared memory, and is ready after the block's next barrier.
__device__ Search search_of(const Logits& logits, bool adjusted, float* peaks, float peak) {
  peaks[threadIdx.x] = peak;
  const float* row = (adjusted ? logits.adjusted : logits.raw) + int64_t(blockIdx.x) * logits.stride;
  return {row, peaks, ceil_div(logits.vocab_size, VOCAB_CHUNK), logits.token_limit, logits.first_id};
}

// The log of the softmax's sum. It is not finite if some logit is not.
__device__ float log_total_of(const VocabChunk& chunk) {
  const float peak = best_of_block({chunk.raw_peak}).score;
  return peak + logf(block_sum(chunk.raw_total * __expf(chunk.raw_peak - peak)));
}

__device__ void list_likeliest(const Search& search, int count, float log_total, Candidate* top) {
  const float floor = search.floor_under_top(count);
  Candidate previous = {INFINITE, -1};
  for (int i = 0; i < count; i++) {
    Candidate best;
    search.each_from(floor, [&](float value, int id) {
      if (previous.beats({value, id})) best.consider({value, id});
    });
    previous = best_of_block(best);
    if (threadIdx.x == 0) top[i] = {previous.score - log_total, previous.id};
  }
}

__device__ Candidate scored(const Search& search, const Draw& draw, int id) {
  return draw.is_greedy() ? Candidate{search[id], id} : draw.candidate(search[id], id);
}

// The best score after `first`'s, whatever the filters would say of it.
__device__ Candidate runner_up(const Search& search, const VocabChunk& chunk, const Draw& draw, int first) {
  const int home = (first - search.first_id) / VOCAB_CHUNK, column = home * VOCAB_CHUNK + threadIdx.x;
  Candidate best = threadIdx.x == home ? Candidate{} : chunk.best;
  if (threadIdx.x < VOCAB_CHUNK && column < search.limit && search.first_id + column != first)
    best.consider(scored(search, draw, search.first_id + column));
  return best_of_block(best);
}
