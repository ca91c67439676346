"""Chooses the kernel and the tiles of an expert matmul, from what routing is likely to do."""

import math
from functools import cache
from typing import NamedTuple

from oarlock.core.arithmetic import ceil_div
from oarlock.kernels.cuda.matmul.gemm_tiling import GemmTiling, soft_max
from oarlock.kernels.cuda.matmul.packing import TILE_ROWS, k_block_count
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.limits import SMALL_GEMM_TOKENS
from oarlock.kernels.operands import Experts, MatmulKernel, Matrix
from oarlock.models.blocks.experts import distinct_experts

_GEMM_TOKENS = 20  # Of each expert, on average. From here wgmma repays its wider tiles, and the gathering of x.
_STAGE_BYTES = 24_000  # At most, so that half an SM holds a few stages.


class SmallTiling(NamedTuple):
    warps: int
    tiles: int  # Of each warp,
    run_tiles: int  # and of one expert in an item.
    octets: int


def expert_tiles(experts: Experts, matrix: Matrix) -> int:
    return matrix.rows // experts.count // TILE_ROWS


def _k_block_bytes(matrix: Matrix) -> int:
    """Of one tile."""
    return matrix.step_bytes * TILE_ROWS // (matrix.rows * k_block_count(matrix))


def _tokens_of_each(experts: Experts, tokens: int) -> float:
    return tokens * experts.routing.top_k / experts.routing.experts


def choose_expert_kernel(experts: Experts, tokens: int, has_gemm: bool) -> MatmulKernel:
    wide = has_gemm and tokens > SMALL_GEMM_TOKENS and _tokens_of_each(experts, tokens) >= _GEMM_TOKENS
    return MatmulKernel.GEMM if wide else MatmulKernel.SMALL_GEMM


def group_octets(experts: Experts, tokens: int) -> int:
    """Few experts should need a second group, which reads their weights again. Routing is seldom even."""
    likely = min(tokens, 2 * _tokens_of_each(experts, tokens) + 3)
    return 1 if likely <= 8 else 2 if likely <= 16 or tokens <= SMALL_GEMM_TOKENS else 4


def small_tiling(gpu: Gpu, experts: Experts, matrix: Matrix, tokens: int) -> SmallTiling:
    routing, octets = experts.routing, group_octets(experts, tokens)
    routed = max(distinct_experts(routing.experts, routing.top_k, tokens), tokens * routing.top_k / (8 * octets))
    held = math.ceil(round(routed * len(experts.held) / routing.experts, 2))
    groups = held + experts.shared * ceil_div(tokens, 8 * octets)
    warps, tiles = _warps_and_tiles(gpu.sms, groups, expert_tiles(experts, matrix), _k_block_bytes(matrix), tokens)
    return SmallTiling(warps, tiles, warps * tiles, octets)


@cache
def _warps_and_tiles(sms: int, groups: int, all_tiles: int, k_block_bytes: int, tokens: int) -> tuple[int, int]:
    def microseconds(option: tuple[int, int]) -> float:
        """For each k-block of the weight. The constants are estimates for an H100."""
        warps, tiles = option
        items, stage_bytes = groups * ceil_div(all_tiles, warps * tiles), warps * tiles * k_block_bytes
        # With more tokens, the count of groups is too unsure to fit the waves to it.
        waves = ceil_div(items, sms) if tokens <= 2 else items / sms + 0.5
        return soft_max(
            items * stage_bytes / 3e6,  # All loads,
            waves * stage_bytes / 45e3,  # an SM's,
            waves * (0.1 + 0.1 * tiles),  # and a turn of the ring.
        )

    # More tokens need more warps to route them.
    options = [(warps, 1) for warps in range(2 if tokens == 1 else 6, 9)]
    options += [(warps, 2) for warps in range(5 if tokens == 1 else 6, 9) if 2 * warps * k_block_bytes < _STAGE_BYTES]
    return min(options, key=microseconds)


def token_tiling(gpu: Gpu, experts: Experts) -> SmallTiling | None:
    """For a down that adds one token's experts itself, if it fits in half an SM."""
    slots, tiles = experts.slots, ceil_div(expert_tiles(experts, experts.down), gpu.sms)
    fits = slots <= 12 and tiles <= 2 and slots * tiles * _k_block_bytes(experts.down) < _STAGE_BYTES
    return SmallTiling(slots, tiles, tiles, ceil_div(slots, 8)) if fits else None


def wide_tiling(experts: Experts, tokens: int) -> GemmTiling:
    """Decoding is paid for again by each group, so groups are large. An item uses only the token groups it needs."""
    many = _tokens_of_each(experts, tokens) > 80
    if experts.gate_up.packed or experts.down.packed:
        return GemmTiling(2, 3, 2, 1) if many else GemmTiling(3, 2, 1, 1)
    return GemmTiling(2, 4, 2, 1) if many else GemmTiling(2, 2, 1, 1)
