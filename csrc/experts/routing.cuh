// Picks each token's experts, weighs them, and sorts the pairs by expert. See routes.cuh.
//
// EXPERT_COUNT, TOP_K, SHARED_EXPERTS, EXPERT_GROUPS, TOP_GROUPS, GROUP_TOP and SOFTMAX are as in Routing.
// BY_SCORE: picks depend on the scores themselves, and not only on the order of the logits.
// A *pick* is an expert's id, EXPERT_COUNT + i for shared expert i, or negative for padding.
#pragma once
#include "experts/routes.cuh"

constexpr int SLOTS = TOP_K + SHARED_EXPERTS, STACK = EXPERT_COUNT + SHARED_EXPERTS;
constexpr int LANE_EXPERTS = ceil_div(EXPERT_COUNT, 32);  // A lane's i-th expert is 32 * i + lane.

// Keys order as their values do, and zero is below them all.
__device__ inline uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);
  return max(bits >> 31 ? ~bits : bits | 0x80000000, 1u);
}
__device__ inline float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

struct Best {
  uint32_t key, index;
};

// Takes the warp's greatest key out.
template <int N> __device__ inline Best take_best(uint32_t (&keys)[N]) {
  uint32_t key = 0, index = 32 * N;
#pragma unroll
  for (int i = 0; i < N; i++) key = max(key, keys[i]);
  key = __reduce_max_sync(ALL_LANES, key);
#pragma unroll
  for (int i = N - 1; i >= 0; i--) index = keys[i] == key ? 32 * i + lane_id() : index;
  index = __reduce_min_sync(ALL_LANES, index);
#pragma unroll
  for (int i = 0; i < N; i++) keys[i] = index == 32 * i + lane_id() ? 0 : keys[i];
  return {key, index};
}

// One token's, for a whole warp. It may be made before the previous kernel has finished.
class Logits {
 public:
  int token;
  bool real, routed;

  Logits() = default;
  __device__ Logits(const Router& router, int token) : token(token) {
    real = token < router.token_count && router.tokens[token].slot >= 0;
    routed = token < router.token_count && real | *router.spread_padding != 0;
  }

  __device__ float at(const Router& router, uint32_t expert) const {
    if (real) return router.logits[token * router.logit_stride + min(expert, EXPERT_COUNT - 1u)];
    const uint32_t mixed = (token * EXPERT_COUNT + expert + 1) * 0x9e3779b1;
    return __uint_as_float(0x3f800000 | (mixed ^ mixed >> 15) * 0x85ebca6b >> 9);
  }

  __device__ void load(const Router& router, float (&values)[LANE_EXPERTS]) const {
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) values[i] = 32 * i + lane_id() < EXPERT_COUNT ? at(router, 32 * i + lane_id()) : -INFINITE;
  }
};

__device__ inline float sigmoid(float logit) { return __fdividef(1, 1 + __expf(-logit)); }

// Turns a token's logits into scores.
class Scorer {
 public:
  __device__ explicit Scorer(const float (&logits)[LANE_EXPERTS]) {
    if (!SOFTMAX) return;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) peak = fmaxf(peak, logits[i]);
    peak = warp_max(peak);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) total = __fadd_rn(total, __expf(logits[i] - peak));
    total = warp_sum(total);
  }
  __device__ float operator()(float logit) const { return SOFTMAX ? __fdiv_rn(__expf(logit - peak), total) : sigmoid(logit); }

 private:
  float peak = -INFINITE, total = 0;
};

__device__ inline void keep_best_groups(uint32_t (&keys)[LANE_EXPERTS]) {
  constexpr int SIZE = EXPERT_COUNT / EXPERT_GROUPS;
  uint32_t group_keys[1] = {}, kept = 0;
#pragma unroll
  for (int group = 0; group < EXPERT_GROUPS; group++) {
    uint32_t members[LANE_EXPERTS];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++)
      members[i] = 32 * i < (group + 1) * SIZE && 32 * i + 32 > group * SIZE && (32 * i + lane_id()) / SIZE == group ? keys[i] : 0;
    uint32_t key = take_best(members).key;
    if (GROUP_TOP == 2) key = key_of(value_of(key) + value_of(take_best(members).key));
    if (lane_id() == group) group_keys[0] = key;
  }
  for (int i = 0; i < TOP_GROUPS; i++) kept |= 1u << take_best(group_keys).index;
#pragma unroll
  for (int i = 0; i < LANE_EXPERTS; i++) keys[i] = kept >> (32 * i + lane_id()) / SIZE % 32 & 1 ? keys[i] : 0;
}

// A warp picks for N tokens side by side, since each step of one must wait for the step before.
template <int N> class Picker {
 public:
  // Reads nothing that the previous kernel writes.
  __device__ Picker(const Router& router, int first_token, int stride) {
#pragma unroll
    for (int n = 0; n < N; n++) logits[n] = Logits(router, first_token + n * stride);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) bias[i] = BY_SCORE && router.bias ? router.bias[min(32 * i + lane_id(), EXPERT_COUNT - 1)] : 0;
  }

  __device__ void pick(const Router& router, int* picks) const {
    float values[N][LANE_EXPERTS];
    uint32_t keys[N][LANE_EXPERTS];
    int own[N];
#pragma unroll
    for (int n = 0; n < N; n++) logits[n].load(router, values[n]), own[n] = EXPERT_COUNT + lane_id() - TOP_K;
#pragma unroll
    for (int n = 0; n < N; n++) make_keys(values[n], keys[n]);
#pragma unroll 1
    for (int slot = 0; slot < TOP_K; slot++)
#pragma unroll
      for (int n = 0; n < N; n++)
        if (const int best = take_best(keys[n]).index; lane_id() == slot) own[n] = best;
#pragma unroll
    for (int n = 0; n < N; n++)
      if (logits[n].token < router.token_count && lane_id() < SLOTS) picks[logits[n].token * SLOTS + lane_id()] = logits[n].routed ? own[n] : -1;
  }

 private:
  __device__ void make_keys(float (&values)[LANE_EXPERTS], uint32_t (&keys)[LANE_EXPERTS]) const {
    if constexpr (BY_SCORE) {
      const Scorer score(values);
#pragma unroll
      for (int i = 0; i < LANE_EXPERTS; i++) values[i] = __fadd_rn(score(values[i]), bias[i]);
    }
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i++) keys[i] = 32 * i + lane_id() < EXPERT_COUNT ? key_of(values[i]) : 0;
    if constexpr (TOP_GROUPS < EXPERT_GROUPS) keep_best_groups(keys);
  }

  Logits logits[N];
  float bias[LANE_EXPERTS];
};

// Negative if this rank does not have the expert.
__device__ inline int place_in_stack(const Router& router, int pick) {
  if (pick >= EXPERT_COUNT) return pick - EXPERT_COUNT + router.held;
  return pick >= router.first_held && pick < router.first_held + router.held ? pick - router.first_held : -1;
}

// A warp writes one token's weights.
__device__ inline void weigh(const Router& router, int token, const int* picks) {
  const Logits logits(router, token);
  const int slot = lane_id(), pick = slot < SLOTS ? picks[token * SLOTS + slot] : EXPERT_COUNT;
  float values[LANE_EXPERTS];
  logits.load(router, values);
  const float score = Scorer(values)(logits.at(router, pick)), total = warp_sum(slot < TOP_K ? score : 0);
  float weight = __fmul_rn(router.renormalize ? __fdiv_rn(score, total + 1e-20f) : score, router.scale);
  if (router.expert_scales && slot < TOP_K && pick >= 0) weight = __fmul_rn(weight, router.expert_scales[pick]);
  if (slot >= TOP_K) weight = router.shared_gate ? sigmoid(router.shared_gate[token * router.gate_stride]) : 1;
  if (slot <= SLOTS) router.weights[token * (SLOTS + 1) + slot] = logits.real && place_in_stack(router, pick) >= 0 ? weight : 0;
}

// The sum over the lanes before this one.
__device__ inline int sum_before(int value) {
  int sum = value;
#pragma unroll
  for (int apart = 1; apart < 32; apart *= 2)
    if (const int other = __shfl_up_sync(ALL_LANES, sum, apart); lane_id() >= apart) sum += other;
  return sum - value;
}

__device__ inline void count_reads(const Router& router, int distinct) {
  if (router.reads && blockIdx.x == 0 && lane_id() < 2) atomicAdd(router.reads + lane_id(), uint64_t(lane_id() ? 1 : distinct));
}

// For the one token of a step: each of its experts is a group. The warp that picked calls it.
__device__ inline void list_pairs(const Router& router, const int* picks, const Routes& routes) {
  const int expert = lane_id() < SLOTS ? place_in_stack(router, picks[lane_id()]) : -1;
  const uint32_t here = __ballot_sync(ALL_LANES, expert >= 0);
  const int row = __popc(here & (1u << lane_id()) - 1);
  if (expert >= 0) routes.groups[row] = {row, uint16_t(expert), 1}, routes.pairs[row] = lane_id();
  if (lane_id() < 2) routes.totals[lane_id()] = __popc(here);
  count_reads(router, __popc(here & (1u << TOP_K) - 1));
}

// A whole block sorts. With FEW, at most 32 tokens, an expert's rows ascend by token, so that blocks which sort apart
// agree. Otherwise their order varies from run to run, which changes no result.
template <bool FEW, int GROUP_ROWS> struct Sorter {
  int tallies[STACK];  // Of each expert's tokens. With FEW, a bit for each.
  int first_rows[STACK];

  // A barrier must follow.
  __device__ void clear() {
    for (int expert = threadIdx.x; expert < STACK; expert += blockDim.x) tallies[expert] = 0;
  }

  __device__ void sort(const Router& router, const int* picks, const Routes& routes) {
    each_pair(router, picks, [&](int pair, int expert) { FEW ? atomicOr(tallies + expert, 1u << pair / SLOTS) : atomicAdd(tallies + expert, 1); });
    __syncthreads();
    if (threadIdx.x < 32) make_groups(router, routes);
    __syncthreads();
    each_pair(router, picks, [&](int pair, int expert) {
      routes.pairs[FEW ? first_rows[expert] + __popc(tallies[expert] & (1u << pair / SLOTS) - 1) : atomicAdd(first_rows + expert, 1)] = pair;
    });
  }

 private:
  template <class Visit> __device__ static void each_pair(const Router& router, const int* picks, Visit visit) {
    constexpr int AT_ONCE = FEW ? 1 : 8;
    const int pairs = router.token_count * SLOTS, threads = blockDim.x;
#pragma unroll 1
    for (int first = threadIdx.x; first < pairs; first += AT_ONCE * threads) {
      int own[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) own[i] = first + i * threads < pairs ? picks[first + i * threads] : -1;
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
        if (const int expert = place_in_stack(router, own[i]); expert >= 0) visit(first + i * threads, expert);
    }
  }

  __device__ void make_groups(const Router& router, const Routes& routes) {
    constexpr int EACH = ceil_div(STACK, 32);
    const int first = EACH * lane_id();
    int counts[EACH], rows = 0, groups = 0, distinct = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      const int tally = first + i < STACK ? tallies[first + i] : 0;
      counts[i] = FEW ? __popc(tally) : tally;
      rows += counts[i], groups += ceil_div(counts[i], GROUP_ROWS), distinct += tally && first + i < router.held;
    }
    int row = sum_before(rows), group = sum_before(groups);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      if (counts[i]) first_rows[first + i] = row;
#pragma unroll 1
      for (int done = 0; done < counts[i]; done += GROUP_ROWS)
        routes.groups[group++] = {row + done, uint16_t(first + i), uint16_t(min(counts[i] - done, GROUP_ROWS))};
      row += counts[i];
    }
    if (lane_id() == 31) routes.totals[0] = group, routes.totals[1] = row;
    if (router.reads) count_reads(router, __reduce_add_sync(ALL_LANES, distinct));
  }
};
