"""Matmuls that cuBLAS and cuBLASLt run, through torch."""

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.matmul.launch import decoder_defines, weights_argument
from oarlock.kernels.cuda.matmul.packing import PACKED_BLOCK_K, TILE_ROWS, k_block_count
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import Activations, Matrix

_UNPACKING_BYTES = 128 << 20  # Enough rows at a time to keep cuBLAS efficient.


class Cublas:
    def __init__(self, launcher: Launcher, buffers: Buffers) -> None:
        self._launcher = launcher
        self._buffers = buffers

    def reserve_unpacking(self, matrix: Matrix) -> None:
        self._buffers.reserve(Region.WORKSPACE, self._launcher.dtype, *_unpacked_shape(matrix))

    def reserve_fp8(self, matrix: Matrix, tokens: int) -> None:
        self._buffers.reserve(Region.WORKSPACE, self._launcher.dtype, tokens, matrix.rows)

    def elements(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Packed weights are unpacked into the workspace, as many rows at a time as fit."""
        if not matrix.packed:
            _multiply(x, matrix.data[: matrix.rows], out)
        else:
            at_once, width = _unpacked_shape(matrix)
            for first in range(0, matrix.rows, at_once):
                rows = min(at_once, matrix.rows - first)
                space = self._buffers.view(Region.WORKSPACE, x.dtype, round_up(rows, TILE_ROWS), width)
                _multiply(x, self._unpack_rows(matrix, first, space)[:rows], out[:, first : first + rows])
        if matrix.bias is not None:
            out += matrix.bias[: matrix.rows]

    def unpack(self, matrix: Matrix) -> Tensor:
        values = matrix.data
        if matrix.packed:
            shape = (round_up(matrix.rows, TILE_ROWS), k_block_count(matrix) * PACKED_BLOCK_K)
            values = values.new_empty(shape, dtype=self._launcher.dtype)
            values = values[:, matrix.column_offset :] if values.is_meta else self._unpack_rows(matrix, 0, values)
        return values[: matrix.rows, : matrix.columns]

    def _unpack_rows(self, matrix: Matrix, first: int, space: Tensor) -> Tensor:
        tiles = len(space) // TILE_ROWS
        self._launcher.launch(
            "unpack_weights",
            decoder_defines(matrix),
            (ceil_div(tiles * k_block_count(matrix), 8), 1),
            256,
            weights=weights_argument(matrix),
            out=space,
            first_tile=first // TILE_ROWS,
            tiles=tiles,
        )
        return space[:, matrix.column_offset :]

    def fp8(self, x: Activations, matrix: Matrix, out: Tensor) -> None:
        assert x.scales is not None and matrix.fp8_scales is not None
        dtype, by_group = self._launcher.dtype, x.scales.ndim == 2
        direct = out.is_contiguous() and out.dtype == dtype
        result = out if direct else self._buffers.view(Region.WORKSPACE, dtype, *out.shape)
        torch._scaled_mm(
            x.values,
            matrix.data.view(torch.float8_e4m3fn).T,
            x.scales.T if by_group else x.scales[:, None],
            matrix.fp8_scales,
            out_dtype=dtype,
            use_fast_accum=not by_group,
            out=result,
        )
        if not direct:
            out.copy_(result)
        if matrix.bias is not None:
            out += matrix.bias[: matrix.rows]


def _unpacked_shape(matrix: Matrix) -> tuple[int, int]:
    tiles, width = ceil_div(matrix.rows, TILE_ROWS), k_block_count(matrix) * PACKED_BLOCK_K
    passes = ceil_div(2 * tiles * TILE_ROWS * width, _UNPACKING_BYTES)
    return ceil_div(tiles, passes) * TILE_ROWS, width


def _multiply(x: Tensor, weight: Tensor, out: Tensor) -> None:
    transposed = weight[:, : x.shape[1]].T
    if out.dtype == x.dtype:
        torch.mm(x, transposed, out=out)
    else:
        torch.mm(x, transposed, out_dtype=out.dtype, out=out)
