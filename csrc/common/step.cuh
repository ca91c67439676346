// The records that describe a step on the device. kernels/state.py has their twins.
#pragma once
#include "common/common.cuh"

constexpr int PAGE_TOKENS = 16, QUERY_TILE = 128, ALTERNATES = 8;

// What a pass over the model is for: see kernels/state.py.
enum Purpose { PLAIN, DRAFT, VERIFY, DRAFT_PREFILL };

struct Segment {
  int slot, start, count, logits;  // A start of -1 means the slot's length, and -2 one less.
  int first_token, first_logits;
  int drafts;  // At most. A verify step's segment is its latest token, its draft tokens, alternates, and padding.
};

struct alignas(16) Token {
  int id, slot, position;
  int kv_index;  // Its position, counted through every slot's row of a page table. Negative for padding, as are the slot and adapter.
  int angle_row, adapter;
  int ends_segment;  // Of a prefill step.
  int is_alternate;  // The draft's second best at this position. Its key and value go to a spare row of the pool.
};

// One token's attention over positions begin to end, of which those under `first` are outside its window.
struct alignas(16) Split {
  Token token;
  int token_index, first, begin, end;
  int index, count;  // Among this token's splits, which are consecutive.
};

// Up to QUERY_TILE consecutive tokens of one segment.
struct alignas(16) QueryTile {
  int slot, first_token, first_position, count;
};

struct Slot {
  uint64_t seed;
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k, top_logprobs, score, prompt_tokens, bias_count, angle_offset, adapter, constrained;
  int min_tokens, early_stop_count;  // So many entries after its biases are ids that must wait for min_tokens.
};
