// The records that describe a step on the device. kernels/state.py has their twins.
#pragma once
#include "common.cuh"

constexpr int PAGE_TOKENS = 16;

struct Row {
  int slot, start, count, logits;  // A negative start means the slot's length.
  int first_token, first_logits;
};

struct alignas(16) Token {
  int id, slot, position;
  int kv_index;  // Where its key and value go in a head's pages. Negative for padding, as is the slot.
};

// One token's attention over positions begin to end.
struct alignas(16) Split {
  Token token;
  int token_index, begin, end;
  uint16_t index, count;  // Among this token's splits, which are consecutive.
};

struct Sampling {
  uint64_t seed;
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k, top_logprobs, score, prompt_tokens, bias_count, unused;
};
