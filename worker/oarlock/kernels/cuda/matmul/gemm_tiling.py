"""Cuts a matmul of many tokens into the items of csrc/matmul/gemm.cu."""

import math
from functools import cache
from typing import NamedTuple

from oarlock.core.arithmetic import ceil_div

DIRECT_TILES = ((2, 1), (2, 2), (3, 2), (2, 3), (2, 4))
TILES = (*DIRECT_TILES, (4, 1), (4, 2))  # Decoding gains from more warps.
_MOST_SPLITS = 8
_MULTICAST_TOKENS = 256  # Beyond this, loading each token once for two blocks repays their keeping in step.


class GemmTiling(NamedTuple):
    warpgroups: int  # Of 64 rows,
    token_groups: int  # and of 64 tokens.
    cluster_blocks: int
    splits: int

    def items(self, tokens: int, rows: int) -> int:
        down = ceil_div(rows, 64 * self.warpgroups * self.cluster_blocks) * self.cluster_blocks
        return down * ceil_div(tokens, 64 * self.token_groups) * self.splits


@cache
def gemm_tiling(
    sms: int, tokens: int, rows: int, k_blocks: int, k_block_bytes: int, direct: bool, most_splits: int
) -> GemmTiling:
    """`k_block_bytes` is of one row. The tensor cores read a `direct` weight without decoding."""

    def microseconds(tiling: GemmTiling) -> float:
        """Fitted to an H100."""
        warpgroups, token_groups, cluster_blocks, splits = tiling
        tma_tiles, items = 1 if direct else 2, tiling.items(tokens, rows)
        waves = ceil_div(items, sms)
        weight_bytes, x_bytes = 64 * warpgroups * k_block_bytes, 8192 * tma_tiles * token_groups
        k_block = soft_max(
            warpgroups * (0.07 * tma_tiles * token_groups + (0 if direct else 0.05)),  # Arithmetic,
            (weight_bytes + x_bytes) / 124e3,  # an SM's loads,
            (weight_bytes + x_bytes / cluster_blocks) * items / waves / 11e6,  # all of them from L2,
            0.22 * tma_tiles,  # and a turn of the ring.
        )
        work = waves * (ceil_div(k_blocks, splits) * k_block + 0.33 * warpgroups * token_groups)
        summing = 1.1 + splits * tokens * rows * 1.65e-6 if splits > 1 else 0
        return soft_max(work, rows * k_blocks * k_block_bytes / 2.9e6) + summing

    cluster_blocks = 2 if tokens > _MULTICAST_TOKENS else 1
    splits = range(1, max(1, min(_MOST_SPLITS, k_blocks, most_splits)) + 1)
    tiles = DIRECT_TILES if direct else TILES
    return min((GemmTiling(*tile, cluster_blocks, count) for tile in tiles for count in splits), key=microseconds)


def soft_max(*times: float) -> float:
    """Of work that overlaps, though not perfectly."""
    return math.sqrt(math.hypot(*(time**2 for time in times)))
