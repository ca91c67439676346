// QKV post-processing of one head by one warp: an optional RMSNorm, then RoPE, then the page.
//
// GATED:         each head's query is followed by the gate of its output.
// NORMS_ACROSS:  the norms of Q and K span all heads, so their mean squares are given and each head has its own gain.
// Q, K and V each have their own pointer and stride, so they may be one packed tensor or three.
// Rounding is spelled out, so that every kernel that includes this gets the same bits.
#pragma once
#include "attention/head.cuh"
#include "common/step.cuh"

struct Heads {
  Element* queries;
  const Element* keys;  // Null in a layer that reads an earlier layer's pages.
  const Element* values;
  uint8_t* key_pages;  // [rows, KEY_DIM]
  uint8_t* value_pages;
  const int* page_table;
  const float* query_gain;
  const float* key_gain;
  const float* angles;  // [rows, pairing_dim / 2] of (cosine, sine)
  const float* mean_squares;  // [tokens, 2]
  const float* sinks;
  int query_stride;
  int key_stride;
  int value_stride;
  int query_heads;
  int kv_heads;
  int group;  // Query head h reads KV head (h + skew) / group.
  int skew;
  int window;
  int head_rows;
  int page_rows;
  int pairing_dim;
  int norm_values;
  float eps;
  int growth_period;  // Queries are multiplied by 1 + beta * log(1 + position / period). Zero for none.
  float growth_beta;
  float key_factor;  // This and the next apply as FP8 is written.
  float value_factor;
  float value_scale;
  float scale;    // This and the next are times log2(e).
  float softcap;  // Zero for none.
};

__device__ inline float score_of(const Heads& heads, float dot_product) {
  const float score = __fmul_rn(dot_product, heads.scale);
  return heads.softcap ? __fmul_rn(heads.softcap, tanhf(__fdividef(score, heads.softcap))) : score;
}

__device__ inline Element* query_of(const Heads& heads, int64_t index, int head) {
  return heads.queries + index * heads.query_stride + head * (KEY_DIM + GATED * VALUE_DIM);
}

template <bool KEY> __device__ inline Head<KEY_DIM> rotated(const Heads& heads, const Token& token, int64_t index, int head) {
  const Element* from = KEY ? heads.keys + index * heads.key_stride + head * KEY_DIM : query_of(heads, index, head);
  const float* gain = (KEY ? heads.key_gain : heads.query_gain) + NORMS_ACROSS * head * KEY_DIM;
  float scale = !KEY && heads.growth_period ? fmaf(heads.growth_beta, __logf(1 + token.position / heads.growth_period), 1) : 1;
  if (NORMS_ACROSS) scale = __fmul_rn(scale, rsqrtf(heads.mean_squares[2 * index + KEY] + heads.eps));
  return {from, gain && !NORMS_ACROSS, gain, heads.eps, heads.angles + int64_t(token.angle_row) * heads.pairing_dim, heads.pairing_dim, scale};
}

// What turns a head's weighted values into its output, given the largest score and the weights' sum.
__device__ inline float output_scale(const Heads& heads, int head, float peak, float total) {
  if (heads.sinks) total = __fadd_rn(total, exp2_fast(fmaf(heads.sinks[head], 1.4426950409f, -peak)));
  return __fmul_rn(reciprocal_fast(total), heads.value_scale);
}

// N columns of a head's output, from their weighted values.
template <int N> __device__ inline Elements<N> output_of(const Heads& heads, int index, int head, int column, const float* values, float scale) {
  const auto gates = GATED ? Elements<N>::load(query_of(heads, index, head) + KEY_DIM + column) : Elements<N>{};
  float outputs[N];
#pragma unroll
  for (int i = 0; i < N; i++)
    outputs[i] = __fmul_rn(__fmul_rn(values[i], scale), GATED ? reciprocal_fast(1 + exp2_fast(gates[i] * -1.4426950409f)) : 1);
  return Elements<N>::from(outputs);
}

__device__ inline int64_t pool_row(const Heads& heads, int64_t head, int kv_index) {
  return head * heads.head_rows + heads.page_table[kv_index / PAGE_TOKENS] * heads.page_rows + kv_index % PAGE_TOKENS;
}

__device__ inline uint8_t* key_at(const Heads& heads, int64_t head, int kv_index) {
  return heads.key_pages + pool_row(heads, head, kv_index) * KEY_DIM * CACHED_BYTES;
}

__device__ inline Head<KEY_DIM> append_key(const Heads& heads, const Token& token, int64_t index, int64_t head) {
  uint8_t* const to = key_at(heads, head, token.kv_index);
  const auto key = rotated<true>(heads, token, index, head);
  key.store_cached(to, heads.key_factor);
  return key;
}

__device__ inline uint8_t* value_at(const Heads& heads, int64_t head, int kv_index) {
  return heads.value_pages + pool_row(heads, head, kv_index) * VALUE_DIM * CACHED_BYTES;
}

__device__ inline Head<VALUE_DIM> append_value(const Heads& heads, const Token& token, int64_t index, int64_t head) {
  uint8_t* const to = value_at(heads, head, token.kv_index);
  const Head<VALUE_DIM> value(heads.values + index * heads.value_stride + head * VALUE_DIM, heads.norm_values, nullptr,
                              heads.eps, nullptr, 0);
  value.store_cached(to, heads.value_factor);
  return value;
}
