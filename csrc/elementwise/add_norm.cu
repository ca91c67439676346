// add_norm: residual = (residual + RMSNorm(delta)) * residual_scale; out = RMSNorm(residual).
//
// Shapes:  residual, delta, out [tokens, hidden]; gains [hidden]; hidden % 8 == 0. The delta, its norm and `out` are
//          each optional. In place of a delta there may be partials [splits, tokens, hidden], which add up to one.
// BRANCHES: above 1, the delta is the sum of the RMSNorms of [BRANCHES, tokens, hidden], each with its `branch_gains`.
// GAINS:   above 1, there are so many gains, and `out` is [GAINS, tokens, hidden].
// RANKS:   above 1, the delta is this rank's part, and the kernel is the all-reduce too.
// Launch:  blocks take tokens in turn.
// Order:   thread i sums vec8s i, i + 512, ..., then block_sum. It depends on hidden alone.
//          A thread keeps its VEC8S in registers, so a token costs one trip to memory.
#include "elementwise/peer_all_reduce.cuh"

struct Args {
  Peers peers;
  Element* residual;
  const Element* delta;
  const float* partials;
  const float* branch_gains;
  const float* delta_gain;
  const float* gain;
  const int* inverse_perm;
  Element* out;
  int tokens;
  int hidden;
  int splits;
  float branch_eps;
  float delta_eps;
  float eps;
  float residual_scale;
};

constexpr int THREADS = 512;

using Floats = Run<float, 8>;

__device__ Floats delta_vec8(const Args& args, int64_t at) {
  Floats values = {};
  if (args.delta) {
    const auto vec8 = Elements<8>::load(args.delta + at);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = vec8[i];
  }
#pragma unroll(VEC8S == 1 ? 4 : 1)
  for (int64_t split = 0; BRANCHES == 1 && split < args.splits; split++) {
    const Floats part = Floats::load(args.partials + split * args.tokens * args.hidden + at);
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] += part[i];
  }
  return values;
}

using Vec8s = Floats[VEC8S];

template <class Visit> __device__ void each_vec8(const Args& args, Visit visit) {
#pragma unroll
  for (int vec8 = 0; vec8 < VEC8S; vec8++)
    if (const int at = 8 * (vec8 * THREADS + threadIdx.x); at < args.hidden) visit(vec8, at);
}

// Few gains are loaded before the previous kernel has ended. Many would not fit in registers, and wait in L2.
class Gains {
 public:
  __device__ Gains(const Args& args, const float* gain) : gain(gain) {
    if (gain) each_vec8(args, [&](int, int at) { EARLY ? void(early = Floats::load(gain + at)) : prefetch(gain + at); });
  }
  __device__ Floats operator[](int at) const { return EARLY ? early : Floats::load(gain + at); }

 private:
  static constexpr bool EARLY = VEC8S == 1 && BRANCHES == 1;
  const float* gain;
  Floats early = {};
};

__device__ float inverse_rms(const Args& args, const Vec8s& values, float eps) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8 * VEC8S; i++) squares += values[i / 8][i % 8] * values[i / 8][i % 8];
  return rsqrtf(block_sum(squares) / args.hidden + eps);
}

__device__ void norm(const Args& args, Vec8s& values, const Gains& gain, float eps) {
  Vec8s gains = {};
  each_vec8(args, [&](int vec8, int at) { gains[vec8] = gain[at]; });
  const float scale = inverse_rms(args, values, eps);
#pragma unroll
  for (int i = 0; i < 8 * VEC8S; i++) values[i / 8][i % 8] *= scale * gains[i / 8][i % 8];
}

__device__ void add_branches(const Args& args, int64_t row, Vec8s& values) {
#pragma unroll
  for (int64_t branch = 0; branch < BRANCHES; branch++) {
    Vec8s part = {};
    each_vec8(args, [&](int vec8, int at) { part[vec8] = delta_vec8(args, branch * args.tokens * args.hidden + row + at); });
    norm(args, part, Gains(args, args.branch_gains + branch * args.hidden), args.branch_eps);
#pragma unroll
    for (int i = 0; i < 8 * VEC8S; i++) values[i / 8][i % 8] += part[i / 8][i % 8];
  }
}

__device__ void store_each_norm(const Args& args, int64_t row, const Vec8s& values) {
  const float scale = inverse_rms(args, values, args.eps);
  each_vec8(args, [&](int vec8, int at) {
    Floats normed[GAINS];
#pragma unroll
    for (int gain = 0; gain < GAINS; gain++) normed[gain] = Floats::load(args.gain + gain * args.hidden + at);
#pragma unroll
    for (int64_t gain = 0; gain < GAINS; gain++) {
#pragma unroll
      for (int i = 0; i < 8; i++) normed[gain][i] *= scale * values[vec8][i];
      Elements<8>::from(normed[gain].values).store(args.out + gain * args.tokens * args.hidden + row + at);
    }
  });
}

SMALL_KERNEL(add_norm, THREADS) {
  if (RELEASES) release_next_kernel();
  const bool works = blockIdx.x < args.tokens;
  const Gains delta_gain(args, works && NORMS_DELTA ? args.delta_gain : nullptr), gain(args, works && GAINS == 1 ? args.gain : nullptr);
  for (int at = 32 * threadIdx.x; works && GAINS > 1 && at < GAINS * args.hidden; at += 32 * THREADS) prefetch(args.gain + at);
  for (int at = 32 * threadIdx.x; works && BRANCHES > 1 && at < BRANCHES * args.hidden; at += 32 * THREADS) prefetch(args.branch_gains + at);
  await_previous_kernel();

  for (int64_t token = blockIdx.x; token < args.tokens; token += gridDim.x) {
    const int64_t row = token * args.hidden;
    Elements<8> residual[VEC8S];
    Vec8s values = {};
    each_vec8(args, [&](int vec8, int at) { residual[vec8] = Elements<8>::load(args.residual + row + at); });
    if constexpr (RANKS > 1) {
      const int exchange = args.peers.exchanges[token] + 1u;
      each_vec8(args, [&](int vec8, int at) {
        values[vec8] = sum_over_ranks(args.peers, Elements<8>::load(args.delta + row + at), exchange, token, at / 8);
      });
      __syncthreads();
      if (threadIdx.x == 0) args.peers.exchanges[token] = exchange;
    } else if constexpr (BRANCHES > 1) {
      add_branches(args, row, values);
    } else {
      each_vec8(args, [&](int vec8, int at) { values[vec8] = delta_vec8(args, row + at); });
    }
    if (NORMS_DELTA) norm(args, values, delta_gain, args.delta_eps);
    each_vec8(args, [&](int vec8, int at) {
#pragma unroll
      for (int i = 0; i < 8; i++) values[vec8][i] = (residual[vec8][i] + values[vec8][i]) * args.residual_scale;
      const auto sum = Elements<8>::from(values[vec8].values);
      sum.store(args.residual + row + at);
#pragma unroll
      for (int i = 0; i < 8; i++) values[vec8][i] = sum[i];
    });
    if constexpr (GAINS > 1) store_each_norm(args, row, values);
    if (GAINS > 1 || !args.gain) continue;
    norm(args, values, gain, args.eps);
    each_vec8(args, [&](int vec8, int at) { Elements<8>::from(values[vec8].values).store_permuted(args.out + row, at, args.inverse_perm); });
  }
}
