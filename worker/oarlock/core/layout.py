"""How every block's cache is cut into pages of one size, so that any page can serve any of them.

A page holds 16 positions of all the layers that keep their whole context. Layers with a window fill pages of that
size, as many to a page as fit, and so need several page tables. A recurrent state is spread over pages too.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.core.cache import PAGE_TOKENS, CacheSpec, KvSpec, StatePart, StateSpec
from oarlock.core.errors import StartupError

_PAGE_ALIGNMENT, _PIECE_ALIGNMENT = 128, 16
_MOST_ROWS = 2**31 - 2**24  # Which leaves room for the spare pages.


class KvPlace(NamedTuple):
    table: int
    offset: int  # In bytes, within a page.


class PiecePlace(NamedTuple):
    """Parts with pieces of one size share a run of the state table's columns, and number their pieces through it."""

    column: int
    first: int
    piece_bytes: int


Place = KvPlace | tuple[PiecePlace, ...]


class PoolLayout(Struct, frozen=True):
    windows: tuple[int | None, ...] = (None,)  # Of each page table. One that keeps every position comes first.
    state_pages: int = 0  # Of a running sequence,
    snapshot_pages: int = 0  # of which the first so many are its checkpoint.
    page_bytes: int = 0
    places: tuple[Place, ...] = ()  # One for each block that has a cache.
    most_pages: int = _MOST_ROWS  # For which a kernel's row numbers fit in 32 bits.

    @property
    def page_major(self) -> bool:
        """A page is consecutive bytes. With one kind of page, each head's pages follow one another instead."""
        return len(self.windows) > 1 or self.state_pages > 0

    @property
    def stream_pages(self) -> int:
        """The most that a decoding sequence holds, beside a page for each 16 positions of any full table."""
        return self.state_pages + sum(table_pages(window, _MOST_ROWS, 1) for window in self.windows if window)

    def streams(self, pages: int, tokens: int) -> int:
        """How many sequences of this length can decode at once."""
        return pages // (self.sequence_pages(tokens, 1) - self.snapshot_pages)

    def sequence_pages(self, tokens: int, step_tokens: int) -> int:
        """The most that one sequence needs at once, with the snapshot that it resumes from."""
        tables = sum(table_pages(window, tokens, step_tokens) for window in self.windows)
        return tables + self.state_pages + self.snapshot_pages


def table_pages(window: int | None, tokens: int, step_tokens: int) -> int:
    """The most that one page table holds of a sequence. A window's two ends may each lie in a page of their own."""
    whole = ceil_div(tokens, PAGE_TOKENS)
    return whole if window is None else min(whole, ceil_div(window + step_tokens, PAGE_TOKENS) + 2)


def lay_out(ranks: Sequence[Sequence[CacheSpec]], max_context: int) -> PoolLayout:
    """From each rank's specs. All ranks run the same plans, so each block gets room for its largest share."""
    specs = [_largest(shares, max_context) for shares in zip(*ranks, strict=True)]
    kv = [spec for spec in specs if isinstance(spec, KvSpec)]
    parts = [part for spec in specs if isinstance(spec, StateSpec) for part in spec.parts]
    windows = sorted({spec.window for spec in kv}, key=lambda window: -(window or math.inf))
    page_bytes = sum(PAGE_TOKENS * spec.token_bytes for spec in kv if spec.window == windows[0])
    page_rows = PAGE_TOKENS * max((spec.heads for spec in kv), default=1)
    if parts or len(windows) > 1:
        if any(len(set(spec.dims)) > 1 for spec in kv):  # Kernels take one stride for a layer's keys and values.
            raise StartupError("--draft cannot pair latent attention with sliding windows or recurrent layers")
        # Kernels count in rows, so a page is a whole number of any layer's.
        row_bytes = [dim * spec.itemsize for spec in kv for dim in spec.dims]
        sizes = [page_bytes, *(PAGE_TOKENS * spec.token_bytes for spec in kv), *(part.nbytes for part in parts)]
        page_bytes = round_up(max(sizes), math.lcm(_PAGE_ALIGNMENT, *row_bytes))
        page_rows = page_bytes // min(row_bytes, default=page_bytes)
    table_windows, kv_places = _fill_tables(kv, windows, page_bytes)
    state_pages, snapshot_pages, piece_places = _fill_state(parts, page_bytes)
    places = tuple(
        kv_places.pop(0) if isinstance(spec, KvSpec) else tuple(piece_places.pop(0) for _ in spec.parts)
        for spec in specs
    )
    return PoolLayout(table_windows, state_pages, snapshot_pages, page_bytes, places, _MOST_ROWS // page_rows)


def _largest(shares: Sequence[CacheSpec], max_context: int) -> CacheSpec:
    if kv := [share for share in shares if isinstance(share, KvSpec)]:
        spec = max(kv, key=lambda share: share.heads)
        return spec if spec.window and spec.window < max_context else replace(spec, window=None)
    parts = []
    for each in zip(*(share.parts for share in shares if isinstance(share, StateSpec)), strict=True):
        nbytes = round_up(max(part.nbytes for part in each), _PIECE_ALIGNMENT)
        parts.append(StatePart(max(part.count for part in each), nbytes, each[0].snapshot))
    return StateSpec(tuple(parts))


def _fill_tables(
    specs: list[KvSpec], windows: list[int | None], page_bytes: int
) -> tuple[tuple[int | None, ...], list[KvPlace]]:
    """Each layer goes into the first table of its window whose pages have room."""
    windows, used, places = windows.copy(), [0] * len(windows), []
    for spec in specs:
        size = PAGE_TOKENS * spec.token_bytes
        fitting = (at for at, window in enumerate(windows) if window == spec.window and used[at] + size <= page_bytes)
        if (table := next(fitting, len(windows))) == len(windows):
            windows.append(spec.window)
            used.append(0)
        places.append(KvPlace(table, used[table]))
        used[table] += size
    return tuple(windows), places


def _fill_state(parts: list[StatePart], page_bytes: int) -> tuple[int, int, list[PiecePlace]]:
    counts: Counter[tuple[bool, int]] = Counter()
    firsts = []
    for part in parts:
        firsts.append(counts[part.snapshot, part.nbytes])
        counts[part.snapshot, part.nbytes] += part.count
    columns, pages, snapshot_pages = {}, 0, 0
    for snapshot, nbytes in sorted(counts, reverse=True):
        columns[snapshot, nbytes] = pages
        pages += ceil_div(counts[snapshot, nbytes], page_bytes // nbytes)
        snapshot_pages = pages if snapshot else snapshot_pages
    places = [
        PiecePlace(columns[part.snapshot, part.nbytes], first, part.nbytes)
        for part, first in zip(parts, firsts, strict=True)
    ]
    return pages, snapshot_pages, places
