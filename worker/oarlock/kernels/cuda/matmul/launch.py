"""Launches our matmul kernels, and picks their tile sizes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.matmul.epilogue import Epilogue
from oarlock.kernels.cuda.matmul.gemm_tiling import GemmTiling, gemm_tiling
from oarlock.kernels.cuda.matmul.packing import TILE_ROWS, k_block_count
from oarlock.kernels.cuda.runtime.constants import constant
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import SMALL_GEMM_TOKENS
from oarlock.kernels.operands import VEC8, Activations, Matrix

_K_SPLITS = constant("K_SPLITS")
_GEMV_TOKENS = 8
_SPLIT_BYTES = 32 << 20  # Room for gemm's partial sums.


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
        "k_blocks": k_block_count(matrix),
        "column_offset": matrix.column_offset,
    }


def weight_maps(launcher: Launcher, matrix: Matrix, tiles: int) -> dict[str, Any]:
    return {
        "codes": launcher.tma_strips(matrix.data, tiles)
        if matrix.tiled
        else launcher.tma_matrix(matrix.data, tiles * TILE_ROWS),
        "side": None if matrix.side is None else launcher.tma_strips(matrix.side, tiles),
        "tiles": tiles,
    }


def launch_gemm(
    launcher: Launcher,
    x: Tensor,
    matrix: Matrix,
    epilogue: str,
    tiling: GemmTiling,
    items: int,
    out: Tensor,
    token_scales: Tensor | None = None,
    experts: dict[str, Any] | None = None,
) -> None:
    warpgroups, token_groups, cluster_blocks, splits = tiling
    defines: dict[str, Any] = {
        "WARPGROUPS": warpgroups,
        "TOKEN_GROUPS": token_groups,
        "CLUSTER_BLOCKS": cluster_blocks,
        "ROUNDED": int(token_scales is not None),
        "EPILOGUE": epilogue,
        "EXPERTS": int(experts is not None),
    }
    launcher.launch(
        "gemm",
        decoder_defines(matrix) | defines,
        (min(items, launcher.gpu.sms) // cluster_blocks * cluster_blocks, 1),
        128 * (warpgroups + 1),
        # Where its registers leave room for a small kernel beside it, so does its memory.
        shared_bytes=launcher.gpu.shared_bytes - 4096 * (warpgroups * token_groups <= 4),
        x=launcher.tma_matrix(x, 64 * (1 if experts else token_groups) // cluster_blocks),
        maps=weight_maps(launcher, matrix, 4 * warpgroups),
        weights=weights_argument(matrix),
        token_scales=token_scales,
        out=out,
        splits=splits,
        out_stride=out.stride(-2),
        experts=experts,
    )


class Matmuls:
    def __init__(self, launcher: Launcher, buffers: Buffers) -> None:
        self._launcher = launcher
        self._buffers = buffers

    def reserve(self, matrix: Matrix) -> None:
        splits = _K_SPLITS if _small_gemm_tiling(self._launcher.gpu, matrix).split else 1
        self._buffers.reserve(
            Region.WORKSPACE, torch.float32, splits, SMALL_GEMM_TOKENS, round_up(matrix.rows, TILE_ROWS)
        )
        self._buffers.reserve(Region.WORKSPACE, torch.uint8, _SPLIT_BYTES)

    def gemv_or_small_gemm(self, x: Activations, matrix: Matrix, epilogue: Epilogue, out: Tensor) -> None:
        """Gives a token the same bits among any others."""
        if len(out) > SMALL_GEMM_TOKENS:
            for values, part in zip(x.values.split(SMALL_GEMM_TOKENS), out.split(SMALL_GEMM_TOKENS), strict=True):
                self.gemv_or_small_gemm(Activations(values), matrix, epilogue, part)
            return
        defines, outputs = epilogue.defines, epilogue.argument(out, matrix)
        # A router's few rows leave SMs enough for every octet of tokens to have its own.
        blocks = ceil_div(len(out), _GEMV_TOKENS) * ceil_div(matrix.rows, TILE_ROWS)
        if len(out) <= _GEMV_TOKENS or (blocks <= self._launcher.gpu.sms and epilogue.lora is None):
            self._gemv(x.values, matrix, defines, outputs)
        else:
            self._split_k_reduce(self._small_gemm(x.values, matrix), defines, outputs)

    def _gemv(self, x: Tensor, matrix: Matrix, defines: dict[str, Any], outputs: dict[str, Any]) -> None:
        gpu = self._launcher.gpu
        self._launcher.launch(
            "gemv",
            decoder_defines(matrix) | defines | _gemv_tiling(gpu, matrix, len(x)),
            (gpu.sms, 1),
            32 * _K_SPLITS + 32,
            shared_bytes=gpu.chained_shared_bytes,
            weights=weights_argument(matrix),
            outputs=outputs,
            x=x,
            columns=matrix.columns,
        )

    def _small_gemm(self, x: Tensor, matrix: Matrix) -> Tensor:
        launcher, octets = self._launcher, 2 if len(x) <= 16 else 4
        split, warps, tiles, runs = _small_gemm_tiling(launcher.gpu, matrix)
        splits = min(_K_SPLITS, k_block_count(matrix)) if split else 1
        partials = self._buffers.view(Region.WORKSPACE, torch.float32, splits, len(x), round_up(matrix.rows, TILE_ROWS))
        launcher.launch(
            "small_gemm",
            decoder_defines(matrix)
            | {
                "ITEMS": "DENSE_ITEMS",
                **Epilogue("STORE_FLOAT").defines,
                "OCTETS": octets,
                "SPLIT": int(split),
                "WARPS": warps,
                "TILES": tiles,
            },
            (launcher.gpu.sms, 1),
            32 * warps + 32,
            shared_bytes=launcher.gpu.chained_shared_bytes,
            x=launcher.tma_matrix(x, 8 * octets),
            maps=weight_maps(launcher, matrix, ceil_div(matrix.rows, TILE_ROWS * runs)),
            weights=weights_argument(matrix),
            outputs=Epilogue("STORE_FLOAT").argument(partials[0]),
            runs=runs,
            experts=None,
            router=None,
            addend=None,
        )
        return partials

    def _split_k_reduce(self, partials: Tensor, defines: dict[str, Any], outputs: dict[str, Any]) -> None:
        splits, tokens, width = partials.shape
        self._launcher.launch_small(
            "split_k_reduce",
            ceil_div(tokens * ceil_div(width, 256), 12),
            384,
            tokens,
            defines | {"SPLITS": 1 if splits == 1 else _K_SPLITS},
            outputs=outputs,
            partials=partials,
            splits=splits,
            width=width,
        )

    def gemm(self, x: Activations, matrix: Matrix, epilogue: Epilogue, out: Tensor) -> None:
        if (partials := self.gemm_or_partials(x, matrix, epilogue, out)) is not None:
            self._split_k_reduce(partials, epilogue.defines, epilogue.argument(out, matrix, scaled=True))

    def gemm_or_partials(self, x: Activations, matrix: Matrix, epilogue: Epilogue, out: Tensor) -> Tensor | None:
        """Where the columns are split, `out` is not written, and the result is the sum of what is returned."""
        launcher, tokens, width = self._launcher, len(out), round_up(matrix.rows, VEC8)
        rounded, k_blocks = x.scales is not None, k_block_count(matrix)
        k_block_bytes = matrix.step_bytes // (round_up(matrix.rows, TILE_ROWS) * k_blocks)
        most_splits = _SPLIT_BYTES // (4 * tokens * width) if epilogue.kind == "STORE" else 1
        tiling = gemm_tiling(
            launcher.gpu.sms, tokens, matrix.rows, k_blocks, k_block_bytes, rounded or not matrix.packed, most_splits
        )
        partials, kind = None, epilogue.kind
        if tiling.splits > 1:
            partials = out = self._buffers.view(Region.WORKSPACE, torch.float32, tiling.splits, tokens, width)
            kind = "STORE_FLOAT"
        launch_gemm(launcher, x.values, matrix, kind, tiling, tiling.items(tokens, matrix.rows), out, x.scales)
        return partials


def _gemv_tiling(gpu: Gpu, matrix: Matrix, tokens: int) -> dict[str, int]:
    octets = ceil_div(tokens, _GEMV_TOKENS)
    owned, room = ceil_div(matrix.rows, TILE_ROWS * (gpu.sms // octets)), 2 if tokens <= 2 else _GEMV_TOKENS
    # More tiles at once read x less often, but leave more idle in the last pass, and the ring with fewer stages.
    most = 3 if matrix.tiled and matrix.table is None else 1 if matrix.decoding.code == "CORRECTED" else 2
    tiles = min(range(1, most + 1), key=lambda tiles: ceil_div(owned, tiles) * (tiles + 0.5))
    deep = matrix.tiled or matrix.rows <= TILE_ROWS * gpu.sms // 4  # A router waits for nothing but x.
    return {
        "TILES": tiles,
        "TOKENS": room,
        "OCTETS": octets,
        "X_CHUNKS": 16 if room == 2 and deep else 8 if deep and not matrix.packed else 4,
    }


class _SmallGemmTiling(NamedTuple):
    split: bool
    warps: int
    tiles: int  # Of each warp.
    runs: int


def _small_gemm_tiling(gpu: Gpu, matrix: Matrix) -> _SmallGemmTiling:
    tiles = ceil_div(matrix.rows, TILE_ROWS)

    def spread(split: bool, warps: int, each: int) -> _SmallGemmTiling:
        """Over as many runs as the same number of waves allows."""
        items = _K_SPLITS if split else 1
        waves = ceil_div(ceil_div(tiles, warps * each) * items, gpu.sms)
        return _SmallGemmTiling(split, warps, each, min(ceil_div(tiles, each), waves * gpu.sms // items))

    def cost(tiling: _SmallGemmTiling) -> float:
        """In a warp's passes over one tile. Splitting adds the writing and reading of partial sums."""
        items = _K_SPLITS if tiling.split else 1
        waves = ceil_div(tiling.runs * items, gpu.sms)
        return waves / items * (tiling.tiles + 0.3) * (1 + (16 / k_block_count(matrix) if tiling.split else 0))

    # Seven warps leave the registers for two tiles' totals as well as their k-splits.
    options = [(False, 8, 1), (True, 8, 1), *([(False, 7, 2), (True, 8, 2)] if matrix.tiled else ())]
    return min((spread(*option) for option in options), key=cost)
