"""Cuts a product of many tokens into the items of csrc/matrix_product.cu."""

from functools import cache
from typing import NamedTuple

from oarlock.core.arithmetic import ceil_div

TILES = ((2, 1), (4, 1), (2, 2), (3, 2), (4, 2), (2, 3), (3, 3), (2, 4))  # Whose sums fit in registers.
_MOST_SPLITS = 8


class MatrixTiling(NamedTuple):
    warpgroups: int  # Of 64 rows,
    token_groups: int  # and of 64 tokens.
    sharers: int
    splits: int

    def items(self, tokens: int, rows: int) -> int:
        down = ceil_div(rows, 64 * self.warpgroups * self.sharers) * self.sharers
        return down * ceil_div(tokens, 64 * self.token_groups) * self.splits


@cache
def matrix_tiling(sms: int, tokens: int, rows: int, spans: int, span_bytes: int, direct: bool, most_splits: int) -> MatrixTiling:
    def microseconds(tiling: MatrixTiling) -> float:
        """Fitted to an H100."""
        warpgroups, token_groups, sharers, splits = tiling
        boxes = 1 if direct else 2
        arithmetic = warpgroups * (0.073 * boxes * token_groups + (0 if direct else 0.04))
        loading = 64 * (warpgroups * span_bytes + 128 * boxes * token_groups / sharers) / 60e3
        rounds = ceil_div(tiling.items(tokens, rows), sms)
        work = rounds * (ceil_div(spans, splits) * (max(arithmetic, loading) + 0.2 * loading) + 1)
        summing = 1.5 + splits * tokens * rows * 1.5e-6 if splits > 1 else 0
        return max(work, rows * spans * span_bytes / 2.9e6) + 0.1 * work + summing

    splits = range(1, max(1, min(_MOST_SPLITS, spans, most_splits)) + 1)
    return min((MatrixTiling(*tile, 2, count) for tile in TILES for count in splits), key=microseconds)
