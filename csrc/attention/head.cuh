// One head, or any short vector, in a warp's registers: its RMSNorm, its RoPE, and its form in a page.
#pragma once
#include "common/fp8.cuh"

constexpr int CACHED_BYTES = FP8_KV ? 1 : 2;

// Lane i holds elements 4i to 4i + 3 of every 128, and zeros past the head's end.
template <int DIM> struct Head {
  static constexpr int VEC4S = ceil_div(DIM, 128);
  Elements<4> vec4s[VEC4S];

  __device__ static int column(int vec4) { return 128 * vec4 + 4 * lane_id(); }

  __device__ Head() : vec4s{} {}

  __device__ explicit Head(const Element* from) {
#pragma unroll
    for (int i = 0; i < VEC4S; i++) vec4s[i] = column(i) < DIM ? Elements<4>::load(from + column(i)) : Elements<4>{};
  }

  // `pairing_dim` 0 means no RoPE. With `norm`, the head's own norm multiplies `scale`.
  __device__ Head(const Element* from, bool norm, const float* gain, float eps, const float* angles, int pairing_dim, float scale = 1)
      : Head(from) {
    if (norm) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 4 * VEC4S; i++) squares = fmaf(vec4s[i / 4][i % 4], vec4s[i / 4][i % 4], squares);
      scale = __fmul_rn(scale, rsqrtf(fmaf(warp_sum(squares), 1.0f / DIM, eps)));
    }
    const auto normed = [&](float value, int at) { return __fmul_rn(__fmul_rn(value, scale), gain ? gain[at] : 1); };
#pragma unroll
    for (int i = 0; i < VEC4S; i++) {
      const int at = column(i), half = pairing_dim / 2, other = at < half ? at + half : at - half;
      if (at >= DIM) continue;
      float values[4];
      if (at < pairing_dim) {
        const auto partner = Elements<4>::load(from + other);
        const float4* turn = reinterpret_cast<const float4*>(angles + 2 * min(at, other));
        const float4 first = turn[0], second = turn[1];
        const float cosine[4] = {first.x, first.z, second.x, second.z}, sine[4] = {first.y, first.w, second.y, second.w};
#pragma unroll
        for (int j = 0; j < 4; j++)
          values[j] = fmaf(normed(vec4s[i][j], at + j), cosine[j],
                           __fmul_rn(normed(partner[j], other + j), at < half ? -sine[j] : sine[j]));
      } else {
#pragma unroll
        for (int j = 0; j < 4; j++) values[j] = normed(vec4s[i][j], at + j);
      }
      vec4s[i] = Elements<4>::from(values);
    }
  }

  template <int WIDTH = DIM> __device__ void store(Element* to) const {
#pragma unroll
    for (int i = 0; i < VEC4S; i++)
      if (column(i) < WIDTH) vec4s[i].store(to + column(i));
  }

  __device__ void store_cached(uint8_t* to, float factor = 1) const {
    if (!FP8_KV) return store(reinterpret_cast<Element*>(to));
#pragma unroll
    for (int i = 0; i < VEC4S; i++)
      if (column(i) < DIM) *reinterpret_cast<uint32_t*>(to + column(i)) = to_e4m3(vec4s[i], 0, factor);
  }
};
