// What the kernels of an expert block tell each other.
//
// A token has *slots*: its picks, best first, then the shared experts. A *pair* is token * slots + slot.
// The *stack* is the experts that this rank has: the held ones, then the shared. Their pairs are sorted by expert
// into *rows*, and a *group* is as many consecutive rows of one expert as a matmul takes at once.
#pragma once
#include "common/step.cuh"

// See Routing in kernels/operands.py.
struct Router {
  const float* logits;
  const float* shared_gate;
  const float* bias;
  const float* expert_scales;
  const Token* tokens;
  const int* spread_padding;  // If set, padding picks experts at random, so that an empty step costs as a real one.
  float* weights;             // [tokens, slots + 1]: zero for an expert that is elsewhere. The last is the addend's.
  uint64_t* reads;            // Optional. It gains the distinct held experts that were picked, and then one.
  int token_count;
  int logit_stride;
  int gate_stride;
  int first_held;
  int held;
  int renormalize;
  float scale;
};

struct alignas(8) Group {
  int first_row;
  uint16_t expert, count;  // The expert is counted within the stack.
};

struct Routes {
  Group* groups;
  int* pairs;   // Each row's.
  int* totals;  // Of groups, and of rows.
};

// One of the block's two matmuls. Gate and up write by row, and down writes by pair.
struct ExpertMatmul {
  Routes routes;
  const uint8_t* shared_gate_up;  // Weights that are sure to be read, and worth fetching early.
  const uint8_t* shared_down;
  int shared_gate_up_bytes;
  int shared_down_bytes;
  int tiles;  // Of one expert.
  float limit;
  float alpha;
};

// A term of weight zero is left out, for nothing has written it.
__device__ inline float add_weighted(float sum, float weight, float term) { return weight == 0 ? sum : fmaf(weight, term, sum); }

// Gate and up, through the epilogue's activation.
template <Epilogue KIND> __device__ inline float activated(const ExpertMatmul& matmul, float gate, float up) {
  if constexpr (KIND != CLAMPED) return gated(gate, up, KIND == GELU);
  // Comparisons keep a NaN, where fminf would drop it.
  gate = gate > matmul.limit ? matmul.limit : gate;
  up = up > matmul.limit ? matmul.limit : up < -matmul.limit ? -matmul.limit : up;
  return gate * reciprocal_fast(1 + exp2_fast(gate * matmul.alpha * -1.4426950409f)) * (up + 1);
}
