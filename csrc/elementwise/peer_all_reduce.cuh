// A one-shot all-reduce over peer memory: each rank writes its part to every other, and adds what it is sent.
//
// Every 8 bytes carry a pair of elements and the number of the exchange, so a reader needs no fence and nothing is
// reset. Two inboxes take turns: a rank can write one only after its peers have finished reading it.
// Order:   ranks ascend, in fp32, so every rank gets the same bits.
#pragma once
#include "common/common.cuh"

struct Peers {
  const int64_t* inboxes;  // Each rank's, as mapped here: [2, tokens, RANKS, vec8s] of Letter.
  int* exchanges;          // How many each token has had.
  int rank;
  int tokens;
  int vec8s;
  float patience_seconds;
};

struct Letter {
  uint4 halves[2];
};

// The sum over the ranks of one vec8 of one token. If a peer never sends its part, the kernel fails.
__device__ inline Run<float, 8> sum_over_ranks(const Peers& peers, const Elements<8>& own, uint32_t exchange, int token, int vec8) {
  const auto letter = [&](int to, int from) {
    return reinterpret_cast<Letter*>(peers.inboxes[to]) + ((exchange % 2 * peers.tokens + token) * RANKS + from) * peers.vec8s + vec8;
  };
#pragma unroll
  for (int rank = 0; rank < RANKS; rank++)
#pragma unroll
    for (int half = 0; half < 2 && rank != peers.rank; half++)
      store_now(letter(rank, peers.rank)->halves + half, {own.pairs[2 * half], exchange, own.pairs[2 * half + 1], exchange});

  Run<float, 8> sum = {};
  const uint64_t deadline = nanoseconds() + uint64_t(peers.patience_seconds * 1e9f);
  for (int rank = 0; rank < RANKS; rank++) {
    Elements<8> part = own;
    while (rank != peers.rank) {
      const uint4 first = load_now(letter(peers.rank, rank)->halves), second = load_now(letter(peers.rank, rank)->halves + 1);
      part = {first.x, first.z, second.x, second.z};
      if (first.y == exchange && first.w == exchange && second.y == exchange && second.w == exchange) break;
      if (nanoseconds() > deadline) __trap();
    }
#pragma unroll
    for (int i = 0; i < 8; i++) sum[i] += part[i];
  }
  return sum;
}
