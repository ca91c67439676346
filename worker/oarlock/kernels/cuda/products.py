"""Launches the three ways to multiply by a weight, and picks their tile sizes."""

from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.kernels.backend import PIECE, VECTOR_TOKENS, Activations, Matrix
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.launcher import Launcher
from oarlock.kernels.cuda.packing import PACKED_SPAN, TILE_ROWS, decoder_defines, span_count


_MATRIX_TILES = ((2, 1), (4, 1), (2, 2), (3, 2))  # Warpgroups and token groups that fit in registers.


class Products:
    def __init__(self, launcher: Launcher, buffers: Buffers) -> None:
        self._launcher = launcher
        self._buffers = buffers

    def vector(self, x: Activations, matrix: Matrix, epilogue: str, out: Tensor, **add_norm: Any) -> None:
        gpu = self._launcher.gpu
        for first in range(0, len(out), VECTOR_TOKENS):
            tokens = min(VECTOR_TOKENS, len(out) - first)
            octets = 1 if tokens <= 8 else 2 if tokens <= 16 else 4
            self._launcher.launch(
                "vector_product",
                decoder_defines(matrix)
                | {"EPILOGUE": epilogue, "OCTETS": octets, "TILES": self._tiles(matrix, octets)},
                (gpu.sms, 1),
                288,
                shared_bytes=gpu.chained_shared_bytes,
                weights=matrix.data,
                bias=matrix.bias,
                x=x.values[first:],
                squares=x.squares,
                out=out[first:],
                tokens=tokens,
                rows=matrix.rows,
                columns=x.values.shape[1],
                lead=matrix.lead,
                spans=span_count(matrix),
                x_stride=x.values.stride(0),
                out_stride=out.stride(0),
                square_count=None if x.squares is None else x.squares.shape[1],
                norm_eps=x.norm and x.norm.eps,
                norm_peak=x.norm and x.norm.peak,
                **add_norm,
            )

    def _tiles(self, matrix: Matrix, octets: int) -> int:
        """How many tiles share a load of x: more of them read x less often, but leave more idle in the last pass."""
        owned = ceil_div(matrix.rows, TILE_ROWS * self._launcher.gpu.sms)
        choices = (1, 2, 3) if matrix.packing and octets < 4 else (1, 2)
        return min(choices, key=lambda tiles: ceil_div(owned, tiles) * (tiles + octets / 2))

    def matrix(self, x: Tensor, matrix: Matrix, epilogue: str, out: Tensor) -> None:
        tokens, width = len(x), round_up(matrix.rows, PIECE)
        room = self._buffers.size(Region.WORKSPACE) // (4 * tokens * width)
        warpgroups, token_groups, splits = self._matrix_tiling(tokens, matrix, room if epilogue == "STORE" else 1)
        target = self._buffers.view(Region.WORKSPACE, torch.float32, splits * tokens, width) if splits > 1 else out
        items = ceil_div(matrix.rows, 64 * warpgroups) * ceil_div(tokens, 64 * token_groups) * splits
        self._launcher.launch(
            "matrix_product",
            decoder_defines(matrix)
            | {
                "EPILOGUE": "STORE_FLOAT" if splits > 1 else epilogue,
                "WARPGROUPS": warpgroups,
                "TOKEN_GROUPS": token_groups,
            },
            (min(items, self._launcher.gpu.sms), 1),
            128 * warpgroups + 64,
            shared_bytes=self._launcher.gpu.shared_bytes - 4096,  # Leaves room for the small kernels beside it.
            x=self._launcher.boxed(x, 64 * token_groups),
            weights=matrix.data,
            bias=matrix.bias,
            out=target,
            rows=matrix.rows,
            lead=matrix.lead,
            spans=span_count(matrix),
            splits=splits,
            out_stride=target.stride(0),
        )
        if splits > 1:
            grid = (ceil_div(width, 1024), tokens)
            self._launcher.launch(
                "sum_splits",
                {},
                grid,
                256,
                partials=target,
                out=out,
                splits=splits,
                width=width,
                out_stride=out.stride(0),
            )

    def _matrix_tiling(self, tokens: int, matrix: Matrix, most_splits: int) -> tuple[int, int, int]:
        sms, spans = self._launcher.gpu.sms, span_count(matrix)

        def microseconds(tiling: tuple[int, int, int]) -> float:
            warpgroups, token_groups, splits = tiling
            items = ceil_div(matrix.rows, 64 * warpgroups) * ceil_div(tokens, 64 * token_groups) * splits
            span = 0.16 * warpgroups * token_groups + 0.12
            summing = 2 + splits * tokens * matrix.rows * 3e-6 if splits > 1 else 0
            return ceil_div(items, sms) * (ceil_div(spans, splits) * span + 1) + summing

        splits = range(1, max(1, min(8, spans, most_splits)) + 1)
        return min(((w, t, s) for w, t in _MATRIX_TILES for s in splits), key=microseconds)

    def library(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Packed weights are unpacked into the workspace, as many rows at a time as fit."""
        if matrix.packing is None:
            self._cublas(x, matrix.data[: matrix.rows], matrix.bias, out)
            return
        tiles, spans, _ = matrix.data.shape
        fitting = self._buffers.size(Region.WORKSPACE) // (2 * TILE_ROWS * spans * PACKED_SPAN)
        at_once = ceil_div(tiles, ceil_div(tiles, fitting))
        for first in range(0, tiles, at_once):
            count = min(at_once, tiles - first)
            values = self._buffers.view(Region.WORKSPACE, x.dtype, count * TILE_ROWS, spans * PACKED_SPAN)
            self._launcher.launch(
                "unpack_weights",
                decoder_defines(matrix),
                (ceil_div(count * spans, 8), 1),
                256,
                weights=matrix.data[first],
                out=values,
                tiles=count,
                spans=spans,
            )
            rows = slice(first * TILE_ROWS, min((first + count) * TILE_ROWS, matrix.rows))
            bias = None if matrix.bias is None else matrix.bias[rows]
            self._cublas(x, values[: rows.stop - rows.start, matrix.lead :], bias, out[:, rows])

    @staticmethod
    def _cublas(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        transposed = weight[:, : x.shape[1]].T
        if out.dtype == x.dtype:
            torch.mm(x, transposed, out=out)
        else:
            torch.mm(x, transposed, out_dtype=out.dtype, out=out)
        if bias is not None:
            out += bias
