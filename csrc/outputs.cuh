// Turns a product's sums into its outputs. Rounding is spelled out, so every kernel that does it gets the same bits.
//
// Norm:     with `squares`, x still lacked the division of its RMSNorm, which is applied to y instead.
// LOW_RANK: adds each token's adapter, after `shrink`.
// EPILOGUE: STORE, STORE_FLOAT: out = y.
//           SILU, GELU: a tile is 8 gate rows, then their 8 up rows; out = activation(gate) * up.
//           ADD_NORM: residual += y; out = residual * gain / gain_peak; next_squares[t, tile] = the tile's sum of
//           residual^2. That is the next product's x and squares, so a norm costs no kernel. A token's squares have room
//           for whole *fours* of tiles. finish_product writes only each four's sum, as many tokens' are slow to read.
//           With `places`, out's columns go where an act-order weight will want them.
#pragma once
#include "low_rank.cuh"

struct Outputs {
  LowRank low_rank;
  const float* row_scales;
  const float* bias;
  const float* squares;
  const int* places;
  void* out;
  Element* residual;
  const float* gain;
  float* next_squares;
  int tokens;
  int rows;
  int out_stride;
  int norm_width;
  float norm_eps;
  float norm_peak;
  float gain_peak;
};

__device__ inline int count_fours(int width) { return ceil_div(width, 4 * TILE_ROWS); }

// What a token's sums still lack of its input's norm. A whole warp calls it, LANES lanes for each token. SUMMED squares
// are from finish_product. The order is always the same: the fours go to 32 totals in turn, which are folded in halves.
template <bool SUMMED, int LANES = 32> __device__ inline float token_scale(const Outputs& outputs, int token) {
  if (!outputs.squares) return 1;
  constexpr int OWN = 32 / LANES;
  using Four = Run<float, SUMMED ? 1 : 4>;
  const int count = count_fours(outputs.norm_width);
  float totals[OWN] = {};
#pragma unroll 1
  for (int base = lane_id() % LANES; base < count; base += 64) {
    Four fours[2 * OWN] = {};
#pragma unroll
    for (int i = 0; i < 2 * OWN; i++)
      if (base + LANES * i < count) fours[i] = reinterpret_cast<const Four*>(outputs.squares)[token * count + base + LANES * i];
#pragma unroll
    for (int i = 0; i < 2 * OWN; i++) {
      const auto tile = [&](int j) { return (4 * (base + LANES * i) + j) * TILE_ROWS < outputs.norm_width ? fours[i][j] : 0; };
      totals[i % OWN] += SUMMED ? fours[i][0] : (tile(0) + tile(1)) + (tile(2) + tile(3));
    }
  }
#pragma unroll
  for (int half = 16; half > 0; half /= 2)
#pragma unroll
    for (int i = 0; i < most(1, half / LANES); i++) totals[i] += half >= LANES ? totals[i + half / LANES] : __shfl_xor_sync(ALL_LANES, totals[0], half);
  return __fmul_rn(rsqrtf(fmaf(totals[0], reciprocal_fast(outputs.norm_width), outputs.norm_eps)), outputs.norm_peak);
}

// N consecutive rows of one token. Neighbouring lanes have the rest of the tile.
template <int N> class Output {
 public:
  uint32_t token, row;
  bool live;

  Output() = default;

  // Reads nothing that the previous kernel writes.
  __device__ Output(const Outputs& outputs, uint32_t token, uint32_t row, bool wanted) : token(token), row(row) {
    live = wanted && token < outputs.tokens && row < outputs.rows;
    if (!live) return;
    if (outputs.row_scales) row_scales = Run<float, N>::load(outputs.row_scales + row);
    if (outputs.bias) bias = Run<float, N>::load(outputs.bias + row);
    if (EPILOGUE == ADD_NORM && outputs.places) places = Run<int, N>::load(outputs.places + row);
    if (EPILOGUE == ADD_NORM) gain = Run<float, N>::load(outputs.gain + row);
  }

  // The same rows of a later token.
  __device__ Output later(const Outputs& outputs, int tokens) const {
    Output other = *this;
    other.token += tokens, other.live &= other.token < outputs.tokens;
    return other;
  }

  __device__ void read_inputs(const Outputs& outputs) {
    if (live && EPILOGUE == ADD_NORM) residual = Run<Element, N>::load(outputs.residual + token * outputs.out_stride + row);
  }

  __device__ Run<float, N> adapted(const Outputs& outputs, Adapter adapter) const {
    return LOW_RANK && live ? expand<N>(outputs.low_rank, token, row, adapter) : Run<float, N>{};
  }

  __device__ void write(const Outputs& outputs, Run<float, N> y, const Run<float, N>& adapted, float token_scale) const {
#pragma unroll
    for (int i = 0; i < N; i++) y[i] = fmaf(fmaf(y[i], outputs.row_scales ? row_scales[i] : 1, adapted[i]), token_scale, bias[i]);
    Element* out = static_cast<Element*>(outputs.out) + token * outputs.out_stride;
    Run<Element, N> rounded;
    if constexpr (EPILOGUE == STORE_FLOAT) {
      if (live) y.store(static_cast<float*>(outputs.out) + token * outputs.out_stride + row);
    } else if constexpr (EPILOGUE == ADD_NORM) {
      add_norm(outputs, y, out);
    } else {
#pragma unroll
      for (int i = 0; i < N; i++)
        rounded[i] = to_element(EPILOGUE == STORE ? y[i] : gated(y[i], __shfl_xor_sync(ALL_LANES, y[i], 8 / N), EPILOGUE == GELU));
      if (live && (EPILOGUE == STORE || row % TILE_ROWS < 8)) rounded.store(out + (EPILOGUE == STORE ? row : row / TILE_ROWS * 8 + row % 8));
    }
  }

 private:
  __device__ void add_norm(const Outputs& outputs, const Run<float, N>& y, Element* out) const {
    Run<Element, N> sum, scaled;
    float squares[N];
#pragma unroll
    for (int i = 0; i < N; i++) {
      sum[i] = to_element(__fadd_rn(to_float(residual[i]), y[i]));
      const float value = live ? to_float(sum[i]) : 0;
      squares[i] = __fmul_rn(value, value), scaled[i] = to_element(__fmul_rn(value, __fdividef(gain[i], outputs.gain_peak)));
    }
#pragma unroll
    for (int apart = 1; apart < N; apart *= 2)
#pragma unroll
      for (int i = 0; i < N; i += 2 * apart) squares[i] += squares[i + apart];
    constexpr int SUMMED_ROWS = N == 1 ? TILE_ROWS : 4 * TILE_ROWS;
    const float total = warp_sum<1, SUMMED_ROWS / N>(squares[0]);
    if (!live) return;
    sum.store(outputs.residual + token * outputs.out_stride + row);
    if (row % SUMMED_ROWS == 0) outputs.next_squares[(token * count_fours(outputs.rows) * 4 * TILE_ROWS + row) / SUMMED_ROWS] = total;
    if (!outputs.places) return scaled.store(out + row);
#pragma unroll
    for (int i = 0; i < N; i++) out[places[i]] = scaled[i];
  }

  Run<float, N> row_scales = {}, bias = {}, gain = {};
  Run<int, N> places = {};
  Run<Element, N> residual = {};
};
