// small_gemm: y[t, n] = sum over k of x[t, k] * W[n, k], for 8 * OCTETS tokens at a time, at the speed that W can be read.
//
// Unlike gemv's, the warps have different rows and share x, so that x is not read again for every few rows.
// Launch:  half of each SM. A block takes *items* in turn, each of TILES tiles to a warp. ITEMS picks their source, one
//          of the three headers included below. Each gives its shapes and its order.
#include "experts/routes.cuh"
#include "matmul/epilogue.cuh"
#include "matmul/weight_stage.cuh"

#define DENSE_ITEMS 1
#define EXPERT_ITEMS 2
#define TOKEN_ITEMS 3

struct Args {
  TmaMatrix x;
  WeightMaps maps;
  Weights weights;
  Outputs outputs;
  ExpertMatmul experts;
  Router router;
  const Element* addend;
  int runs;
};

constexpr int TOKENS = 8 * OCTETS, TMA_TILES = Decoder::BLOCK_K / 64, X_BYTES = TMA_TILES * TOKENS * TMA_ROW_BYTES;
constexpr int IN_FLIGHT_BYTES = 45 << 10;  // The best on an H100.
using Stage = WeightStage<WARPS * TILES, ITEMS == TOKEN_ITEMS ? WARPS : 1>;

__host__ __device__ constexpr int weight_stages(int most, int other_bytes) {
  return least(most, (SHARED_BYTES / 1024 * 1024 - other_bytes - sizeof(SharedTable) - 1280) / Stage::BYTES);
}

// Column c of an mma has this token of its octet, so that neighbouring lanes read different banks of a TMA tile.
__device__ int token_of(int column) { return column / 2 + column % 2 * 4; }

using Sums = float[TILES][OCTETS][4];

// One k-block, for the first octets. A chunk's two mmas may have sums of their own, and then neither waits for the other.
template <int USED_OCTETS>
__device__ void multiply(Sums& first, Sums& second, const uint8_t* stage, const uint8_t* tma_tiles, const SharedTable& table, int warp) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; chunk++) {
    Operands a[TILES];
#pragma unroll
    for (int t = 0; t < TILES; t++)
      Decoder::decode<false>(ITEMS == TOKEN_ITEMS ? Stage::k_block(stage, t, table, warp) : Stage::k_block(stage, warp * TILES + t, table), chunk, a[t]);
#pragma unroll
    for (int octet = 0; octet < USED_OCTETS; octet++) {
      const auto x = Elements<8>::load(tma_tiles + 8 * octet * TMA_ROW_BYTES + tma_tiles_offset<TOKENS>(token_of(lane_id() / 4), 4 * chunk + lane_id() % 4));
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++)
        mma((i < TILES ? first : second)[i % TILES][octet], a[i % TILES][i / TILES], x.pairs[i / TILES * 2], x.pairs[i / TILES * 2 + 1]);
    }
  }
}

#if ITEMS == DENSE_ITEMS
#include "matmul/small_gemm_dense.cuh"
#elif ITEMS == EXPERT_ITEMS
#include "matmul/small_gemm_experts.cuh"
#else
#include "matmul/small_gemm_token.cuh"
#endif
static_assert(sizeof(Shared) <= SHARED_BYTES);

KERNEL(small_gemm, 32 * (WARPS + LOADERS), 2) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  ActivationRing activations(shared.activations);
  WeightRing weights(shared.weights);
  run_items(args, shared, weights, activations);
}
