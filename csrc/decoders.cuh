// How each weight layout becomes tensor-core operands. kernels/cuda/packing.py writes these layouts.
//
// A *tile* is 16 rows of a weight, a *span* a decoder's unit of its columns, a *chunk* 32 columns of a span.
// For a chunk, lane (g, t) gets columns 8t to 8t + 7 of rows g and g + 8, as the operands of two mma steps. That
// reorders the columns, and the lane that loads the same 8 activations with one instruction reorders them alike.
// Where activations come from a box in shared memory they cannot be, so packed layouts also decode IN_ORDER.
#pragma once
#include "common.cuh"

constexpr int TILE_ROWS = 16, CHUNK = 32;
enum Epilogue { STORE, STORE_FLOAT, SILU, GELU, ADD_NORM };
using Operands = uint32_t[2][4];

#if BITS == 16

// Row-major, so that cuBLAS reads it too. Rows are padded with zeros to whole spans.
struct Decoder {
  static constexpr int SPAN = 64;
  static constexpr int RUNS = TILE_ROWS;  // Separate runs of memory in a tile,
  static constexpr int SPAN_BYTES = 128;  // and the bytes that a span takes in each.
  static constexpr int RUN_PADDING = 64;  // In shared memory, against bank conflicts.
  static constexpr float RESTORE = 1;

  __device__ static void decode(const uint8_t* span, int run_stride, int chunk, Operands& a) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const auto row = Elements<8>::load(span + (lane_id() / 4 + 8 * half) * run_stride + chunk * 64 + lane_id() % 4 * 16);
#pragma unroll
      for (int i = 0; i < 4; i++) a[i / 2][i % 2 * 2 + half] = row.pairs[i];
    }
  }
};

#elif BITS == 4

// [tile][span]: codes as [chunk][lane][step] words, then scales and, with ZEROS, zero points as [group][g] pairs for
// rows g and g + 8. A byte is one column, row g in its low nibble; a word's bytes are a step's columns 0, 2, 1, 3.
//
// A masked code is a subnormal number, which one fma turns into a weight without any conversion.
struct Decoder {
  static constexpr int SPAN = 128, GROUPS = SPAN / GROUP;
  static constexpr int RUNS = 1, SPAN_BYTES = 1024 + GROUPS * 32 * (1 + ZEROS), RUN_PADDING = 0;
  // bf16 has the range to take off a zero point of 8 and to scale in that one fma. Weights come out 2^33 too small.
  static constexpr bool ONE_FMA = !HALF && !ZEROS;
  static constexpr float RESTORE = ONE_FMA ? 0x1p33f : 1;

  template <bool IN_ORDER = false> __device__ static void decode(const uint8_t* span, int, int chunk, Operands& a) {
    uint32_t pairs[4];  // Of columns, in bytes 0 and 2.
    if constexpr (IN_ORDER) {
      const uint4* quad = reinterpret_cast<const uint4*>(span) + 16 * chunk + lane_id() / 4 * 2;
      const uint32_t ours = 0x200 + 0x101 * (lane_id() % 2 + (lane_id() & 2) * 2);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const uint4 words = quad[i];
        pairs[2 * i] = __byte_perm(words.x, words.y, ours), pairs[2 * i + 1] = __byte_perm(words.z, words.w, ours);
      }
    } else {
      const uint2 words = reinterpret_cast<const uint2*>(span)[32 * chunk + lane_id()];
      pairs[0] = words.x, pairs[1] = words.x >> 8, pairs[2] = words.y, pairs[3] = words.y >> 8;
    }
    const uint32_t* group = reinterpret_cast<const uint32_t*>(span + 1024) + chunk * CHUNK / GROUP * 8 + lane_id() / 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint32_t both = half ? 0x3232 : 0x1010, scale = __byte_perm(group[0], 0, both);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const uint32_t codes = pairs[i] & 0x000f000f << 4 * half;
        uint32_t& weights = a[i / 2][i % 2 * 2 + half];
        if constexpr (ONE_FMA) {
          weights = fma_pair(codes, scale, multiply_pair(scale, 0x80008000 | 0x00080008 << 4 * half));
        } else {
          // (code - zero) / 512, exactly. Zero points are stored times -1 / 512, and scales times 512.
          const uint32_t lift = HALF ? (half ? 0x68006800 : 0x78007800) : (half ? 0x7b807b80 : 0x7d807d80);
          const uint32_t zero = ZEROS ? __byte_perm(group[8 * GROUPS], 0, both) : 0xa400a400;
          weights = multiply_pair(fma_pair(codes, lift, zero), scale);
        }
      }
    }
  }
};

#endif

constexpr int CHUNKS = Decoder::SPAN / CHUNK;
