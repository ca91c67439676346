// The chance that a guess is wrong, from the gap between the draft's two best scores.
#pragma once
#include "common/step.cuh"

struct Doubts {
  const float* gaps;   // [slots, ALTERNATES], in logits.
  float* log_errors;   // [slots]. The log of the draft's usual error in a gap, in units of FIRST_ERROR.
  const float* floor;  // Of the round's confidence.
};

constexpr float FIRST_ERROR = 0.6f, LEARNING_RATE = 0.04f, MOST_LOG_ERROR = 2;

// The chance that the error is larger than the gap and against it, if errors have a Laplace distribution.
__device__ inline float doubt(const Doubts& doubts, int slot, int position) {
  const float gap = doubts.gaps[slot * ALTERNATES + position % ALTERNATES];
  return 0.5f * __expf(-gap / (FIRST_ERROR * __expf(doubts.log_errors[slot])));
}

// Moves the slot's error towards the one that would have predicted a round's outcome. `first` is a position.
__device__ inline void calibrate(const Doubts& doubts, int slot, int first, int made, int right) {
  float surprise = right < made;
  for (int i = 0; i < min(right + 1, made); i++) surprise -= doubt(doubts, slot, first + i);
  doubts.log_errors[slot] = fminf(fmaxf(doubts.log_errors[slot] + LEARNING_RATE * surprise, -MOST_LOG_ERROR), MOST_LOG_ERROR);
}
