// The gated delta rule, as its three kernels share it. kernels/reference/delta_rule.py has the maths.
//
// A value head has CHANNELS inputs a token: its key head's query and key, then its own value. Each goes through a
// causal convolution of TAPS and a SiLU. The head's *matrix*, float32 [VALUE_DIM, KEY_DIM], then takes an *update*.
//
// Between steps a head keeps the matrix and the convolution's *window* as they were before its *checkpoint*, a multiple
// of CHECKPOINT_TOKENS, and each later token in a ring, by position. So rolling back is just starting earlier.
#pragma once
#include "common/state.cuh"
#include "common/step.cuh"

constexpr int CHECKPOINT_TOKENS = 16, RING_TOKENS = 32, DELTA_CHUNK_TOKENS = 32;
constexpr int CHANNELS = 2 * KEY_DIM + VALUE_DIM, WINDOW = TAPS - 1;
constexpr float LOG2_E = 1.4426950409f;

struct DeltaRule {
  StatePieces matrices;
  StatePieces windows;
  StatePieces rings;
  const Element* queries;
  const Element* keys;
  const Element* values;
  const Element* gates;
  const Element* betas;
  const Element* steps;
  const Element* taps;  // [heads, TAPS, CHANNELS]
  const float* decay_rates;
  const float* step_biases;
  const float* gain;
  const Token* tokens;
  const int* origins;
  const int* snapshot_at;
  Element* out;  // [tokens, heads * VALUE_DIM]
  int query_stride;
  int key_stride;
  int value_stride;
  int gate_stride;
  int beta_stride;
  int step_stride;
  int heads;
  int group;
  int skew;
  float eps;
};

// What delta_chunks leaves for delta_scan, by token. The convolved values go where the output will.
struct Chunks {
  Element* queries_and_keys;  // [tokens, key_heads, 2, KEY_DIM], of unit length but for the queries' scale.
  Element* mixing;            // [tokens, heads, 2, DELTA_CHUNK_TOKENS]: its part in its chunk's updates, and outputs.
  float* decays;              // [tokens, heads, 4]: from its chunk's start to it, from it to the end, and over all.
  int key_heads;
};

// matrix = matrix * decay + value key^T. The key's length is divided out of the value.
struct alignas(16) Update {
  Element key[KEY_DIM];
  float value[VALUE_DIM];
  float decay;
};

struct alignas(16) Window {
  Element inputs[WINDOW][CHANNELS];
};

struct TokenRing {
  struct {
    Element inputs[CHANNELS];
    Update update;
  } tokens[RING_TOKENS];
  int checkpoint;
};

// Where the checkpoint is once a sequence has this length. A late mask may take its last token back.
__device__ inline int checkpoint_for(int length) { return (length - 1) / CHECKPOINT_TOKENS * CHECKPOINT_TOKENS; }

__device__ inline int key_head_of(const DeltaRule& rule, int head) { return (head + rule.skew) / rule.group; }

// A head's channels are in three parts: its query, key and value.
__device__ inline int part_width(int part) { return part < 2 ? KEY_DIM : VALUE_DIM; }
__device__ inline int part_stride(const DeltaRule& rule, int part) { return part == 0 ? rule.query_stride : part == 1 ? rule.key_stride : rule.value_stride; }

// One head of one segment, with what it kept from earlier steps.
struct Sequence {
  Window* window;
  TokenRing* ring;
  int slot, head, key_head, first_token, start, checkpoint;

  __device__ static Sequence of(const DeltaRule& rule, int slot, int head, int first_token, int start) {
    TokenRing* ring = reinterpret_cast<TokenRing*>(piece_at(rule.rings, slot, head));
    Window* window = reinterpret_cast<Window*>(piece_at(rule.windows, slot, head));
    return {window, ring, slot, head, key_head_of(rule, head), first_token, start, start == rule.origins[slot] ? start : ring->checkpoint};
  }

  __device__ int64_t token_at(int position) const { return first_token + position - start; }

  // The oldest update to replay. A draft model may have skipped positions, whose stale updates cost it only accuracy.
  __device__ int first_replayed() const { return max(checkpoint, start - RING_TOKENS); }

  __device__ const Element* new_input(const DeltaRule& rule, int position, int channel) const {
    const int64_t token = token_at(position);
    if (channel < KEY_DIM) return rule.queries + token * rule.query_stride + key_head * KEY_DIM + channel;
    if (channel < 2 * KEY_DIM) return rule.keys + token * rule.key_stride + (key_head - 1) * KEY_DIM + channel;
    return rule.values + token * rule.value_stride + head * VALUE_DIM + channel - 2 * KEY_DIM;
  }

  // At most WINDOW before the checkpoint, and not before position 0.
  __device__ const Element* old_inputs(int position) const {
    return position < checkpoint ? window->inputs[position - checkpoint + WINDOW] : ring->tokens[uint32_t(position) % RING_TOKENS].inputs;
  }

  // The whole block writes the window of a checkpoint or a snapshot.
  __device__ void save_window(const DeltaRule& rule, int position, void* to) const {
    for (int i = 8 * threadIdx.x; i < WINDOW * CHANNELS; i += 8 * blockDim.x) {
      const int from = position - WINDOW + i / CHANNELS, channel = i % CHANNELS;
      Elements<8>::load(from < start ? old_inputs(from) + channel : new_input(rule, from, channel)).store(static_cast<Element*>(to) + i);
    }
  }

  // The whole block starts to copy so many.
  __device__ void request_updates(Update* to, int position, int count) const {
    constexpr int VEC8S = sizeof(Update) / 16;
    const auto* tokens = ring->tokens;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < count * VEC8S; i += blockDim.x)
      copy_16(reinterpret_cast<uint4*>(to) + i, reinterpret_cast<const uint4*>(&tokens[(position + i / VEC8S) % RING_TOKENS].update) + i % VEC8S, true);
  }
};

__device__ inline float sigmoid(float x) { return reciprocal_fast(1 + exp2_fast(x * -LOG2_E)); }

__device__ inline float log2_decay(float rate, float step) { return -LOG2_E * rate * (step > 20 ? step : log1pf(expf(step))); }

// Four channels of the token that is last of `inputs`.
__device__ inline Run<float, 4> convolve(const Elements<4>* taps, const Elements<4>* inputs) {
  Run<float, 4> sums = {};
#pragma unroll
  for (int i = 0; i < 4; i++) {
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) sums[i] = fmaf(taps[tap][i], inputs[tap][i], sums[i]);
    sums[i] *= sigmoid(sums[i]);
  }
  return sums;
}

// In these a warp has one head of one token, four elements a lane. Lanes past its end have zeros.

template <class Four> __device__ inline float sum_of_squares(const Four& x) {
  return warp_sum(fmaf(x[0], x[0], fmaf(x[1], x[1], fmaf(x[2], x[2], x[3] * x[3]))));
}

// What gives a key unit length, or a query that and its scale.
template <class Four> __device__ inline float normalizer(const Four& x, bool is_query) {
  return rsqrtf(sum_of_squares(x) + 1e-6f) * (is_query ? rsqrtf(KEY_DIM) : 1);
}

__device__ inline bool lane_has_values() { return 4 * lane_id() < VALUE_DIM; }

__device__ inline Elements<4> load_gates(const DeltaRule& rule, int64_t token, int head) {
  return lane_has_values() ? Elements<4>::load(rule.gates + token * rule.gate_stride + head * VALUE_DIM + 4 * lane_id()) : Elements<4>{};
}

__device__ inline Elements<4> gated_norm(const float* row, const float* gain, Elements<4> gates, float eps) {
  const Run<float, 4> x = lane_has_values() ? Run<float, 4>::load(row + 4 * lane_id()) : Run<float, 4>{};
  const Run<float, 4> gains = Run<float, 4>::load(gain + 4 * lane_id() % VALUE_DIM);
  const float scale = rsqrtf(fmaf(sum_of_squares(x), 1.0f / VALUE_DIM, eps));
  float y[4];
#pragma unroll
  for (int i = 0; i < 4; i++) y[i] = x[i] * gated(gates[i], gains[i], false) * scale;
  return Elements<4>::from(y);
}
