// Turns a matmul's sums into its outputs. Rounding is spelled out, so every kernel that does it gets the same bits.
//
// LORA: adds each token's adapter, after `lora_a`.
// EPILOGUE: STORE, STORE_FLOAT: out = y.
//           SILU, GELU: a tile is 8 gate rows, then their 8 up rows; out = activation(gate) * up.
//           ADD_NORM: residual += y; out = residual * gain / gain_peak; next_squares[t, tile] = the tile's sum of
//           residual^2. That is the next matmul's x and squares, so a norm costs no kernel.
//           With `inverse_perm`, out's columns go where an act-order weight will want them.
#pragma once
#include "matmul/deferred_norm.cuh"
#include "matmul/lora.cuh"

struct Outputs {
  LoraPool lora;
  DeferredNorm norm;
  const float* row_scales;
  const float* bias;
  const int* inverse_perm;
  void* out;
  Element* residual;
  const float* gain;
  float* next_squares;
  int tokens;
  int rows;
  int out_stride;
  float gain_peak;
};

// N consecutive rows of one token. Neighbouring lanes have the rest of the tile.
template <int N> class Output {
 public:
  uint32_t token, row;
  bool live;

  // Reads nothing that the previous kernel writes.
  __device__ Output(const Outputs& outputs, uint32_t token, uint32_t row, bool wanted) : token(token), row(row) {
    live = wanted && token < outputs.tokens && row < outputs.rows;
    if (!live) return;
    if (outputs.row_scales) row_scales = Run<float, N>::load(outputs.row_scales + row);
    if (outputs.bias) bias = Run<float, N>::load(outputs.bias + row);
    if (EPILOGUE == ADD_NORM && outputs.inverse_perm) inverse_perm = Run<int, N>::load(outputs.inverse_perm + row);
    if (EPILOGUE == ADD_NORM) gain = Run<float, N>::load(outputs.gain + row);
  }

  __device__ void read_inputs(const Outputs& outputs) {
    if (live && EPILOGUE == ADD_NORM) residual = Run<Element, N>::load(outputs.residual + token * outputs.out_stride + row);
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
    const float total = warp_sum<1, TILE_ROWS / N>(squares[0]);
    if (!live) return;
    sum.store(outputs.residual + token * outputs.out_stride + row);
    if (row % TILE_ROWS == 0) outputs.next_squares[token * squares_stride(outputs.rows) + row / TILE_ROWS] = total;
    if (!outputs.inverse_perm) return scaled.store(out + row);
#pragma unroll
    for (int i = 0; i < N; i++) out[inverse_perm[i]] = scaled[i];
  }

  Run<float, N> row_scales = {}, bias = {}, gain = {};
  Run<int, N> inverse_perm = {};
  Run<Element, N> residual = {};
};
