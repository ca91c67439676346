// FP8, mostly by integer instructions, which every GPU has.
#pragma once
#include "common/common.cuh"

// Two bytes of a word as 16-bit integers.
template <bool SIGNED> __device__ inline uint32_t widen_bytes(uint32_t word, int first, int second) {
  return permute_bytes(word, 0, first | (SIGNED ? 8 | first : 4) << 4 | second << 8 | (SIGNED ? 8 | second : 4) << 12);
}

// Two sign-extended E4M3 or E5M2 bytes as elements.
template <int MANTISSA_BITS> __device__ inline uint32_t from_fp8(uint32_t widened) {
  constexpr int SHIFT = (HALF ? 10 : 7) - MANTISSA_BITS, BIAS = (1 << (6 - MANTISSA_BITS)) - 1;
  return multiply_pair(widened << SHIFT & (NEGATIVE | 0x007f007f << SHIFT), power_of_two((HALF ? 15 : 127) - BIAS));
}

// Bytes `first` and `second` of a word of E4M3, as elements.
__device__ inline uint32_t e4m3_pair(uint32_t word, int first, int second) { return from_fp8<3>(widen_bytes<true>(word, first, second)); }

// Four values, each rounded to the nearest E4M3 and at most 448 in size.
template <class Values> __device__ inline uint32_t to_e4m3(const Values& values, int first, float factor) {
#if FP8_CONVERSION && __CUDA_ARCH__
  return pack_e4m3(values[first] * factor, values[first + 1] * factor) | pack_e4m3(values[first + 2] * factor, values[first + 3] * factor) << 16;
#else
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float value = values[first + i] * factor;
    const uint32_t bits = __float_as_uint(fminf(fabsf(value), 448) * 0x1p-120f);
    word |= ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20 | __float_as_uint(value) >> 31 << 7) << 8 * i;
  }
  return word;
#endif
}
