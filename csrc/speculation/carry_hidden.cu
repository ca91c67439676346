// carry_hidden: moves hidden states between a draft head's pass and the slots, which each keep one for the next draft.
//
// AFTER_STEP: a slot keeps the row of its last computed position, and each token takes the id that follows it.
// LOAD:       each row gets its slot's, or zeros for padding.
// SAVE:       each slot keeps its row.
// Shapes:  rows [tokens, width]; carried [slots, width]; width % 8 == 0.
// Launch:  one block for each token.
#include "common/step.cuh"

enum Carry { AFTER_STEP, LOAD, SAVE };

struct Args {
  const int* history;
  const int* lengths;
  Token* tokens;
  Element* rows;
  Element* carried;
  int history_stride;
  int width;
  int carry;
};

KERNEL(carry_hidden, 256, 4) {
  Token& token = args.tokens[blockIdx.x];
  const int64_t slot = token.slot;
  const bool saves = slot >= 0 && (args.carry == SAVE || (args.carry == AFTER_STEP && token.position + 1 == args.lengths[slot]));
  Element* row = args.rows + int64_t(blockIdx.x) * args.width;
  for (int at = 8 * threadIdx.x; at < args.width; at += 8 * blockDim.x) {
    if (saves) Elements<8>::load(row + at).store(args.carried + slot * args.width + at);
    if (args.carry == LOAD) (slot < 0 ? Elements<8>{} : Elements<8>::load(args.carried + slot * args.width + at)).store(row + at);
  }
  if (args.carry == AFTER_STEP && slot >= 0 && threadIdx.x == 0) token.id = args.history[slot * args.history_stride + token.position + 1];
}
