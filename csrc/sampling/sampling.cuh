// What the sampling kernels share. A token is drawn as the largest logit / temperature + Gumbel noise.
#pragma once
#include "common/step.cuh"

constexpr int VOCAB_CHUNK = 512;  // Logits that one warp holds at a time, 16 a lane.
constexpr int PER_LANE = VOCAB_CHUNK / 32;

struct Logits {
  float* raw;       // [rows, stride]
  float* adjusted;  // The same after mask, bias and penalties; written only for rows that have some.
  const int* logit_tokens;
  const Token* tokens;
  const Slot* slots;
  const int* mask_indices;  // Null except in a resample: each row's mask, or -1 to leave the row as it is.
  const uint32_t* masks;   // [masks, ceil(token_limit / 32)], with a bit set for each token that may be drawn.
  int* history;
  int history_stride;
  int stride;
  int vocab_size;
  int token_limit;  // Columns from here up count in the softmax's sum, and are never output.
  int first_id;     // Of column 0, where these are one rank's logits.
};

// The higher score wins, and among equals the lower id.
struct Candidate {
  float score = -INFINITE;
  int id = 0x7fffffff;

  __device__ bool beats(Candidate other) const { return score > other.score || (score == other.score && id < other.id); }
  __device__ void consider(Candidate other) {
    if (other.beats(*this)) *this = other;
  }
  __device__ Candidate best_of_warp() const {
    Candidate best = *this;
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2)
      best.consider({__shfl_xor_sync(ALL_LANES, best.score, bit), __shfl_xor_sync(ALL_LANES, best.id, bit)});
    return best;
  }
};

constexpr int MAX_TOP_LOGPROBS = 20;
constexpr int REJECTED = -2, NOT_DRAFTED = -3;

struct Result {
  int id;  // -1 if the logits were not finite, REJECTED after a wrong draft token, NOT_DRAFTED past the last one.
  float logprob;
  Candidate top[MAX_TOP_LOGPROBS];
  int diverged;  // Set in the first result once the ranks have disagreed on some token.
};

// What local_argmax finds in VOCAB_CHUNK logits.
struct alignas(16) VocabChunk {
  float raw_peak, raw_total;  // Of every raw logit; the total is of exp(logit - peak), and NaN if any is not finite.
  float listed_peak;          // Of the raw logits that may be output.
  float peak, total;          // Of the adjusted logits that may be output, at the row's temperature.
  Candidate best;
};

__device__ inline bool has_penalties(const Slot& sampling) {
  return sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 || sampling.frequency_penalty != 0;
}
__device__ inline bool is_adjusted(const Logits& logits, const Slot& sampling) {
  return logits.masks || has_penalties(sampling) || sampling.bias_count + sampling.early_stop_count > 0;
}

__device__ inline bool is_filtered(const Slot& sampling) {
  return sampling.temperature > 0 && (sampling.top_k > 0 || sampling.top_p < 1 || sampling.min_p > 0);
}
__device__ inline float min_p_floor(const Slot& sampling, float peak) { return peak + sampling.temperature * logf(sampling.min_p); }

// The index of the token that a row of logits follows, or -1 where there is nothing to draw.
__device__ inline int token_of_row(const Logits& logits, int row) {
  return logits.masks && logits.mask_indices[row] < 0 ? -1 : logits.logit_tokens[row];
}

// Where the token after this one goes.
__device__ inline int& next_token(const Logits& logits, const Token& token) {
  return logits.history[int64_t(token.slot) * logits.history_stride + token.position + 1];
}

// Where a draw goes, which depends on what the pass is for.
struct Draws {
  Result* results;
  int* alternates;
  float* gaps;
  int purpose;
};

__device__ inline void put_draw(const Draws& draws, const Logits& logits, const Token& token, int id, float logprob, bool finite) {
  if (!logits.slots[token.slot].score && draws.purpose == PLAIN) next_token(logits, token) = id;
  draws.results[blockIdx.x].id = finite ? id : -1, draws.results[blockIdx.x].logprob = logprob;
}

__device__ inline void put_draft(const Draws& draws, const Logits& logits, const Token& token, Candidate drawn, Candidate alternate) {
  const int at = token.slot * ALTERNATES + (token.position + 1) % ALTERNATES;
  const float temperature = logits.slots[token.slot].temperature;
  next_token(logits, token) = drawn.id, draws.alternates[at] = alternate.score > -INFINITE ? alternate.id : 0;
  draws.gaps[at] = fabsf(drawn.score - alternate.score) * (temperature > 0 ? temperature : 1);
}

__device__ inline int id_in_chunk(int chunk, int i) { return chunk * VOCAB_CHUNK + i / 4 * 128 + lane_id() * 4 + i % 4; }

// Ids from `limit` up read as minus infinity.
__device__ inline void load_chunk(const float* row, int chunk, int limit, float (&values)[PER_LANE]) {
#pragma unroll
  for (int i = 0; i < PER_LANE; i += 4) {
    const int id = id_in_chunk(chunk, i);
    const float4 four = id < limit ? *reinterpret_cast<const float4*>(row + id) : float4{};
#pragma unroll
    for (int j = 0; j < 4; j++) values[i + j] = id + j < limit ? (&four.x)[j] : -INFINITE;
  }
}

// Scores tokens for one draw. The noise depends on the seed, the position and the token id alone.
class Draw {
 public:
  __device__ Draw(const Slot& sampling, int position)
      : key(mix(mix(sampling.seed) + position)), coldness(sampling.temperature > 0 ? 1 / sampling.temperature : 0) {}

  __device__ bool is_greedy() const { return coldness == 0; }
  __device__ float weight(float logit, float peak) const { return __expf((logit - peak) * coldness); }

  __device__ Candidate candidate(float logit, int id) const {
    // Winning noise comes from near zero, where a float has its precision.
    const float uniform = fminf((uint32_t(mix(key + id * GOLDEN) >> 32) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    return {fmaf(logit, coldness, -__logf(-log1pf(-uniform))), id};
  }

 private:
  static constexpr uint64_t GOLDEN = 0x9e3779b97f4a7c15;

  // SplitMix64's output function.
  __device__ static uint64_t mix(uint64_t bits) {
    bits += GOLDEN;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  uint64_t key;
  float coldness;
};
