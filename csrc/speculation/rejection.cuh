// The chance that a draft token is wrong, from the gap between the draft's two best scores.
#pragma once
#include "common/step.cuh"

struct RejectionModel {
  const float* gaps;   // [slots, ALTERNATES], in logits.
  float* log_errors;   // [slots]. The log of the draft's usual error in a gap, in units of FIRST_ERROR.
  const float* floor;  // Of the verify step's confidence.
};

constexpr float FIRST_ERROR = 0.6f, LEARNING_RATE = 0.04f, MOST_LOG_ERROR = 2;

// The chance that the error is larger than the gap and against it, if errors have a Laplace distribution.
__device__ inline float rejection_probability(const RejectionModel& rejection, int slot, int position) {
  const float gap = rejection.gaps[slot * ALTERNATES + position % ALTERNATES];
  return 0.5f * __expf(-gap / (FIRST_ERROR * __expf(rejection.log_errors[slot])));
}

// Moves the slot's error towards the one that would have predicted a verify step's outcome. `first` is a position.
__device__ inline void calibrate(const RejectionModel& rejection, int slot, int first, int made, int accepted) {
  float surprise = accepted < made;
  for (int i = 0; i < min(accepted + 1, made); i++) surprise -= rejection_probability(rejection, slot, first + i);
  rejection.log_errors[slot] = fminf(fmaxf(rejection.log_errors[slot] + LEARNING_RATE * surprise, -MOST_LOG_ERROR), MOST_LOG_ERROR);
}
