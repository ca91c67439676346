// How each weight layout becomes tensor-core operands. kernels/cuda/matmul/packing.py writes these layouts.
//
// A *tile* is 16 rows of a weight, a *k-block* 64 or 128 of its columns, a *chunk* 32 columns of a k-block.
// *K-split* s is k-blocks s, s + 8, s + 16 and so on.
// For a chunk, lane (g, t) gets columns 8t to 8t + 7 of rows g and g + 8, as the operands of two mma steps. That
// reorders the columns, and the lane that loads the same 8 activations with one instruction reorders them alike.
// Activations in a TMA tile cannot be reordered, so for them weights are decoded IN_ORDER.
//
// 8 and 16 bits: row-major, so that cuBLAS reads them too, and padded with zeros to whole k-blocks. Group data lies
//   apart, in `side` [tile][k-block].
// 4 bits: [tile][k-block], each 1024 bytes of codes as [chunk][lane][step] words, then its group data.
// Group data: scales, then any zero points or offsets, each as [group][g] pairs for rows g and g + 8.
// Every result is still to be multiplied by its row's scale.
#pragma once
#include "common/fp8.cuh"
#include "common/ring.cuh"

enum Code { DENSE, UINT4, UINT8, TABLE4, E4M3, E5M2, CORRECTED };
enum Scales { NO_SCALES, ELEMENT_SCALES, E4M3_SCALES, E8M0_SCALES };  // Byte scales need bf16's range.
enum Origin { CENTERED, ZEROS, OFFSETS };

constexpr int CHUNK = 32, K_SPLITS = 8, DENSE_BLOCK_K = 64, PACKED_BLOCK_K = 128;
constexpr int INT4_CODE_BYTES = TILE_ROWS * PACKED_BLOCK_K / 2;  // In a k-block of one tile.

// An integer code, read as an element, is a subnormal number: the code times 2^-SUBNORMAL_LOG2. packing.py reads these
// exponents, and stores scales and zero points to match.
constexpr int BF16_SUBNORMAL_LOG2 = 133, FP16_SUBNORMAL_LOG2 = 24;
constexpr int SUBNORMAL_LOG2 = HALF ? FP16_SUBNORMAL_LOG2 : BF16_SUBNORMAL_LOG2;
constexpr int ONE_FMA_SHORTFALL_LOG2 = 33;  // What no bf16 scale can make up of that, and the row's scale does.
constexpr int CODE_DIVISOR_LOG2 = 9;  // With two fmas, the first divides codes by this, and scales are stored times it.

constexpr int IN_TMA_TILE = 0;  // As a run stride: the rows lie in a TMA tile.
using Operands = uint32_t[2][4];

struct Weights {
  const uint8_t* codes;
  const uint8_t* side;
  const uint32_t* table;  // The pair of elements that each byte of codes stands for.
  const float* row_scales;
  const float* bias;
  int rows;
  int k_blocks;
  int column_offset;
};

// One k-block of one tile, in global or shared memory, as one lane sees it.
struct KBlock {
  const uint8_t *codes, *side;
  const uint8_t* table;
  int run_stride;
  uint32_t entry_bytes, entry_offset;
  int g = lane_id() / 4, t = lane_id() % 4;
};

template <Code KIND, int GROUP_COLUMNS, Scales SCALE_KIND, Origin ORIGIN_KIND> struct Format {
  static constexpr int BITS = KIND == DENSE ? 16 : KIND == UINT4 || KIND == TABLE4 ? 4 : 8;
  static constexpr int BLOCK_K = BITS == 16 ? DENSE_BLOCK_K : PACKED_BLOCK_K, GROUPS = BLOCK_K / GROUP_COLUMNS;
  static constexpr int SCALE_BYTES = GROUPS * (SCALE_KIND == NO_SCALES ? 0 : SCALE_KIND == ELEMENT_SCALES ? 32 : 16);
  static constexpr int GROUP_BYTES = SCALE_BYTES + (ORIGIN_KIND == CENTERED ? 0 : 32 * GROUPS);
  // A tile is RUNS separate runs of memory, and a k-block takes K_BLOCK_BYTES of each.
  static constexpr int RUNS = BITS == 4 ? 1 : TILE_ROWS, K_BLOCK_BYTES = BITS == 4 ? INT4_CODE_BYTES + GROUP_BYTES : 128;
  static constexpr int SIDE_BYTES = BITS == 4 ? 0 : GROUP_BYTES;
  static constexpr int RUN_PADDING = BITS == 4 ? 0 : 4 * BITS;  // In shared memory, against bank conflicts.
  // For each SM, and the best on an H100. The first loads compete with the previous kernel's, so fewer go at once.
  static constexpr int IN_FLIGHT_BYTES = (BITS == 4 ? 55 : 68) << 10, EARLY_BYTES = (BITS == 4 ? 30 : 36) << 10;
  // bf16 has the range to centre and scale an integer code in one fma. Its results fall short, as above.
  static constexpr bool ONE_FMA = !HALF && ORIGIN_KIND == CENTERED;

  template <bool IN_ORDER> __device__ static void decode(const KBlock& k_block, int chunk, Operands& a) {
    uint32_t words[2][4];
    fetch<IN_ORDER>(k_block, chunk, words);
    const uint8_t* groups = BITS == 4 ? k_block.codes + INT4_CODE_BYTES : k_block.side;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int column = chunk * CHUNK + (GROUP_COLUMNS >= CHUNK ? 0 : IN_ORDER ? i / 2 * 16 : k_block.t / 2 * 16);
#pragma unroll
      for (int half = 0; half < 2; half++)
        a[i / 2][i % 2 * 2 + half] = value(words[half][i], half, IN_ORDER ? 0 : i % 2, k_block, groups, column / GROUP_COLUMNS * 8 + k_block.g);
    }
  }

 private:
  // Pair i of each row: as elements, as 16-bit integers, or for 4 bits both rows' codes in bytes 0 and 2.
  template <bool IN_ORDER> __device__ static void fetch(const KBlock& k_block, int chunk, uint32_t (&words)[2][4]) {
#pragma unroll
    for (int half = 0; half < 2; half++)
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int row = k_block.g + 8 * half;
        const int byte = (CHUNK * chunk + 8 * k_block.t) * BITS / 8;
        const uint8_t* ours = k_block.codes + (k_block.run_stride == IN_TMA_TILE ? swizzled_offset(row, byte / 16) + byte % 16 : row * k_block.run_stride + byte);
        if constexpr (BITS == 16) {
          words[half][i] = Elements<8>::load(ours).pairs[i];
        } else if constexpr (BITS == 8 && IN_ORDER) {
          const uint8_t* vec8 = k_block.codes + swizzled_offset(row, 2 * chunk + i / 2);
          words[half][i] = widen_bytes<KIND != UINT8>(reinterpret_cast<const uint16_t*>(vec8)[i % 2 * 4 + k_block.t], 0, 1);
        } else if constexpr (BITS == 8) {
          words[half][i] = widen_bytes<KIND != UINT8>(Elements<4>::load(ours).pairs[i / 2], i % 2 * 2, i % 2 * 2 + 1);
        } else if constexpr (IN_ORDER) {
          const auto quad = Elements<8>::load(k_block.codes + 256 * chunk + 32 * k_block.g + i / 2 * 16);
          const uint32_t bytes = 0x200 + 0x101 * (k_block.t % 2 + k_block.t / 2 * 4);
          words[half][i] = permute_bytes(quad.pairs[i % 2 * 2], quad.pairs[i % 2 * 2 + 1], bytes);
        } else {
          words[half][i] = Elements<4>::load(k_block.codes + 256 * chunk + 32 * k_block.g + 8 * k_block.t).pairs[i / 2];
          if (KIND == UINT4) words[half][i] >>= i % 2 * 8;
        }
      }
  }

  __device__ static uint32_t row_of(const uint8_t* pairs, int at, int half) {
    return __byte_perm(reinterpret_cast<const uint32_t*>(pairs)[at], 0, half ? 0x3232 : 0x1010);
  }

  __device__ static uint32_t scale(const uint8_t* groups, int at, int half) {
    if constexpr (SCALE_KIND == ELEMENT_SCALES) return row_of(groups, at, half);
    const uint32_t bytes = widen_bytes<SCALE_KIND == E4M3_SCALES>(reinterpret_cast<const uint16_t*>(groups)[at], half, half);
    return SCALE_KIND == E4M3_SCALES ? from_fp8<3>(bytes) : bytes << 7;
  }

  __device__ static uint32_t value(uint32_t word, int half, int byte, const KBlock& k_block, const uint8_t* groups, int at) {
    if constexpr (KIND == UINT4 || KIND == UINT8) {
      // A masked code is a subnormal number, which fma takes without any conversion. Row g + 8 has the high nibbles.
      const int shift = BITS == 4 ? 4 * half : 0;
      const uint32_t codes = BITS == 4 ? word & 0x000f000f << shift : word, factor = scale(groups, at, half);
      if constexpr (ONE_FMA) return fma_pair(codes, factor, multiply_pair(factor, NEGATIVE | 0x00010001 << (BITS - 1 + shift)));
      // (code - zero) over the divisor, exactly. Zero points are stored negated, and over the divisor too.
      const uint32_t stored = ORIGIN_KIND == CENTERED ? 0 : row_of(groups + SCALE_BYTES, at, half);
      const uint32_t zero = ORIGIN_KIND == ZEROS ? stored : ORIGIN_KIND == OFFSETS ? 0 : NEGATIVE | power_of_two(BITS - 1 - CODE_DIVISOR_LOG2);
      const uint32_t small = fma_pair(codes, power_of_two(SUBNORMAL_LOG2 - CODE_DIVISOR_LOG2 - shift), zero);
      return fma_pair(small, factor, ORIGIN_KIND == OFFSETS ? stored : NEGATIVE);
    }
    if constexpr (KIND == TABLE4) word = *reinterpret_cast<const uint32_t*>(k_block.table + __dp4a(word, k_block.entry_bytes << 8 * (2 * half + byte), k_block.entry_offset));
    if constexpr (KIND == E4M3 || KIND == E5M2) word = from_fp8<KIND == E4M3 ? 3 : 2>(word);
    return SCALE_KIND == NO_SCALES ? word : multiply_pair(word, scale(groups, at, half));
  }
};

// FP8, plus a correction whose 4-bit k-blocks are the side data.
template <> struct Format<CORRECTED, 128, ELEMENT_SCALES, CENTERED> : Format<E4M3, 128, NO_SCALES, CENTERED> {
  using Correction = Format<UINT4, 128, ELEMENT_SCALES, CENTERED>;
  static constexpr int SIDE_BYTES = Correction::K_BLOCK_BYTES;

  template <bool IN_ORDER> __device__ static void decode(const KBlock& k_block, int chunk, Operands& a) {
    Operands correction;
    Format<E4M3, 128, NO_SCALES, CENTERED>::decode<IN_ORDER>(k_block, chunk, a);
    Correction::decode<IN_ORDER>({k_block.side, nullptr, nullptr, 0, 0, 0, k_block.g, k_block.t}, chunk, correction);
#pragma unroll
    for (int i = 0; i < 8; i++)
      a[i / 4][i % 4] = fma_pair(correction[i / 4][i % 4], power_of_two(Correction::ONE_FMA ? ONE_FMA_SHORTFALL_LOG2 : 0), a[i / 4][i % 4]);
  }
};

using Decoder = Format<CODE, GROUP, SCALES, ORIGIN>;
constexpr int CHUNKS = Decoder::BLOCK_K / CHUNK;

// A k-block where it lies in global memory.
__device__ inline KBlock stored_k_block(const Weights& weights, int64_t tile, int k_block) {
  const int run_stride = weights.k_blocks * Decoder::K_BLOCK_BYTES;
  return {weights.codes + tile * Decoder::RUNS * run_stride + k_block * Decoder::K_BLOCK_BYTES,
          weights.side + (tile * weights.k_blocks + k_block) * Decoder::SIDE_BYTES, reinterpret_cast<const uint8_t*>(weights.table),
          run_stride, 4, 0};
}

// The 8 consecutive weights that a lane has of row g + 8 * half, times `factor`.
__device__ inline Elements<8> scaled_row(const Operands& a, int half, float factor) {
  float values[8];
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float2 pair = unpack(a[i / 2][i % 2 * 2 + half]);
    values[2 * i] = pair.x * factor, values[2 * i + 1] = pair.y * factor;
  }
  return Elements<8>::from(values);
}

// The table in shared memory, with a copy for each lane so that no two lanes meet in a bank.
struct SharedTable {
  uint4 copies[CODE == TABLE4 ? 256 * 8 : 1];

  // The caller's threads, 0 to `threads`, then need a barrier.
  __device__ void fill(const Weights& weights, int threads) {
    if constexpr (CODE == TABLE4)
#pragma unroll 8
      for (int i = threadIdx.x; i < 256 * 8; i += threads) {
        const uint32_t pair = weights.table[i / 8];
        copies[i] = {pair, pair, pair, pair};
      }
  }
  __device__ KBlock k_block(const uint8_t* codes, const uint8_t* side, int run_stride) const {
    return {codes, side, reinterpret_cast<const uint8_t*>(copies), run_stride, 128, 4u * lane_id()};
  }
};
