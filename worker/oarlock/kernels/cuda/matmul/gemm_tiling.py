"""Cuts a product of many tokens into the items of csrc/matmul/gemm.cu."""

import math
from functools import cache
from typing import NamedTuple

from oarlock.core.arithmetic import ceil_div

DIRECT_TILES = ((2, 1), (2, 2), (3, 2), (2, 3), (2, 4))
TILES = (*DIRECT_TILES, (4, 1), (4, 2))  # Decoding gains from more warps.
_MOST_SPLITS = 8
_SHARING_TOKENS = 256  # Beyond this, loading each token once for two blocks repays their keeping in step.


class MatrixTiling(NamedTuple):
    warpgroups: int  # Of 64 rows,
    token_groups: int  # and of 64 tokens.
    sharers: int
    splits: int

    def items(self, tokens: int, rows: int) -> int:
        down = ceil_div(rows, 64 * self.warpgroups * self.sharers) * self.sharers
        return down * ceil_div(tokens, 64 * self.token_groups) * self.splits


@cache
def matrix_tiling(
    sms: int, tokens: int, rows: int, spans: int, span_bytes: int, direct: bool, most_splits: int
) -> MatrixTiling:
    """`span_bytes` is of one row. The tensor cores read a `direct` weight without decoding."""

    def microseconds(tiling: MatrixTiling) -> float:
        """Fitted to an H100."""
        warpgroups, token_groups, sharers, splits = tiling
        boxes, items = 1 if direct else 2, tiling.items(tokens, rows)
        rounds = ceil_div(items, sms)
        weight_bytes, x_bytes = 64 * warpgroups * span_bytes, 8192 * boxes * token_groups
        span = _soft_max(
            warpgroups * (0.07 * boxes * token_groups + (0 if direct else 0.05)),  # Arithmetic,
            (weight_bytes + x_bytes) / 124e3,  # an SM's loads,
            (weight_bytes + x_bytes / sharers) * items / rounds / 11e6,  # all of them from L2,
            0.22 * boxes,  # and a turn of the ring.
        )
        work = rounds * (ceil_div(spans, splits) * span + 0.33 * warpgroups * token_groups)
        summing = 1.1 + splits * tokens * rows * 1.65e-6 if splits > 1 else 0
        return _soft_max(work, rows * spans * span_bytes / 2.9e6) + summing

    sharers = 2 if tokens > _SHARING_TOKENS else 1
    splits = range(1, max(1, min(_MOST_SPLITS, spans, most_splits)) + 1)
    tiles = DIRECT_TILES if direct else TILES
    return min((MatrixTiling(*tile, sharers, count) for tile in tiles for count in splits), key=microseconds)


def _soft_max(*times: float) -> float:
    """Of work that overlaps, though not perfectly."""
    return math.sqrt(math.hypot(*(time**2 for time in times)))
