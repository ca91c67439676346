"""Launches our two product kernels, and picks their tile sizes."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.launcher import Launcher
from oarlock.kernels.cuda.packing import TILE_ROWS, span_count
from oarlock.kernels.operands import PIECE, VECTOR_TOKENS, Activations, Matrix

SPLIT_BYTES = 32 << 20  # Room for the matrix kernel's partial sums.
_MATRIX_TILES = ((2, 1), (4, 1), (2, 2), (3, 2))  # Warpgroups and token groups that fit in registers.


def decoder_defines(matrix: Matrix) -> dict[str, int | str]:
    code, group, scales, origin = matrix.decoding
    return {"CODE": code, "GROUP": group, "SCALES": scales, "ORIGIN": origin}


def weights_argument(matrix: Matrix) -> dict[str, Any]:
    return {
        "codes": matrix.data,
        "side": matrix.side,
        "table": matrix.table,
        "row_scales": matrix.row_scales,
        "bias": matrix.bias,
        "rows": matrix.rows,
        "spans": span_count(matrix),
        "lead": matrix.lead,
    }


class Products:
    def __init__(self, launcher: Launcher, buffers: Buffers) -> None:
        self._launcher = launcher
        self._buffers = buffers

    def vector(
        self, x: Activations, matrix: Matrix, epilogue: str, out: Tensor, low_rank: Any = None, **add_norm: Any
    ) -> None:
        gpu = self._launcher.gpu
        for first in range(0, len(out), VECTOR_TOKENS):
            tokens = min(VECTOR_TOKENS, len(out) - first)
            octets = 1 if tokens <= 8 else 2 if tokens <= 16 else 4
            tiles = _vector_tiles(ceil_div(matrix.rows, TILE_ROWS * gpu.sms), matrix.data.ndim == 3, octets)
            self._launcher.launch(
                "vector_product",
                decoder_defines(matrix)
                | {"EPILOGUE": epilogue, "OCTETS": octets, "TILES": tiles, "LOW_RANK": int(low_rank is not None)},
                (gpu.sms, 1),
                288,
                shared_bytes=gpu.chained_shared_bytes,
                weights=weights_argument(matrix),
                low_rank=low_rank,
                x=x.values[first:] if first else x.values,
                squares=x.squares,
                out=out[first:] if first else out,
                tokens=tokens,
                columns=matrix.columns,
                x_stride=x.values.stride(0),
                out_stride=out.stride(0),
                norm_width=x.norm and len(x.norm.gain),
                norm_eps=x.norm and x.norm.eps,
                norm_peak=x.norm and x.norm.peak,
                **add_norm,
            )

    def matrix(self, x: Tensor, matrix: Matrix, epilogue: str, out: Tensor) -> None:
        launcher, tokens, width = self._launcher, len(x), round_up(matrix.rows, PIECE)
        most_splits = SPLIT_BYTES // (4 * tokens * width) if epilogue == "STORE" else 1
        warpgroups, token_groups, splits = _matrix_tiling(
            launcher.gpu.sms, tokens, matrix.rows, span_count(matrix), most_splits
        )
        target = self._buffers.view(Region.WORKSPACE, torch.float32, splits * tokens, width) if splits > 1 else out
        items = ceil_div(matrix.rows, 64 * warpgroups) * ceil_div(tokens, 64 * token_groups) * splits
        tiling = {"WARPGROUPS": warpgroups, "TOKEN_GROUPS": token_groups}
        launcher.launch(
            "matrix_product",
            decoder_defines(matrix) | tiling | {"EPILOGUE": "STORE_FLOAT" if splits > 1 else epilogue},
            (min(items, launcher.gpu.sms), 1),
            128 * warpgroups + 64,
            shared_bytes=launcher.gpu.shared_bytes - 4096,  # Leaves room for the small kernels beside it.
            x=launcher.boxed(x, 64 * token_groups),
            codes=launcher.boxed(matrix.data, 64 * warpgroups) if matrix.data.ndim == 2 else None,
            weights=weights_argument(matrix),
            out=target,
            splits=splits,
            out_stride=target.stride(0),
        )
        if splits > 1:
            grid = (ceil_div(width, 1024), tokens)
            launcher.launch(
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


def _vector_tiles(owned: int, four_bits: bool, octets: int) -> int:
    """How many tiles share a load of x: more of them read x less often, but leave more idle in the last pass."""
    choices = (1, 2, 3) if four_bits and octets < 4 else (1, 2)
    return min(choices, key=lambda tiles: ceil_div(owned, tiles) * (tiles + octets / 2))


@cache
def _matrix_tiling(sms: int, tokens: int, rows: int, spans: int, most_splits: int) -> tuple[int, int, int]:
    def microseconds(tiling: tuple[int, int, int]) -> float:
        """Fitted to an H100."""
        warpgroups, token_groups, splits = tiling
        items = ceil_div(rows, 64 * warpgroups) * ceil_div(tokens, 64 * token_groups) * splits
        span = 0.115 * warpgroups * (token_groups + 1) + 0.03
        summing = 2 + splits * tokens * rows * 3e-6 if splits > 1 else 0
        return ceil_div(items, sms) * (ceil_div(spans, splits) * span + 1) + summing

    splits = range(1, max(1, min(8, spans, most_splits)) + 1)
    return min(((w, t, s) for w, t in _MATRIX_TILES for s in splits), key=microseconds)
