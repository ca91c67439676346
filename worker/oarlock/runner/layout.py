"""Lays a plan's rows out as one batch of tokens, and decides how each row attends."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.core.plan import PAGE_TOKENS, Row
from oarlock.kernels.backend import VECTOR_TOKENS
from oarlock.kernels.state import DenseBatch, DeviceState, StepShape
from oarlock.runner.slots import Slots
from oarlock.runner.uploads import Uploads

# Paged attention reads a sequence once for each token. Past this many reads of a position, dense attention is worth
# the launches of a step without a graph.
_PAGED_PREFILL_READS = 100_000


@dataclass(frozen=True, slots=True)
class Layout:
    shape: StepShape
    result_rows: list[int]  # Where the plan's results will be, in its order,
    result_slots: list[int]  # and whose they are.


class Arranger:
    def __init__(self, state: DeviceState, uploads: Uploads, slots: Slots) -> None:
        self._state = state
        self._uploads = uploads
        self._slots = slots
        most = state.limits.logits
        sizes = (1, 2, 4, *range(8, 32, 8), *range(32, 128, 16), *range(128, most, 32))
        self._graph_sizes = [*(size for size in sizes if size < most), most]
        self._dense_words = 0

    @property
    def graph_shapes(self) -> list[StepShape]:
        """Every shape that `arrange` pads to."""
        return [StepShape(size, size, single) for size in self._graph_sizes for single in (True, False)]

    def arrange(self, rows: Sequence[Row]) -> Layout:
        """Uploads the rows too."""
        tokens = sum(row.count for row in rows)
        chunks = [row for row in rows if row.count > 1]
        reads = sum(row.count * (row.start + row.count / 2) for row in chunks)
        if tokens <= self._graph_sizes[-1] and (tokens <= VECTOR_TOKENS or reads <= _PAGED_PREFILL_READS):
            size = self._graph_sizes[bisect_left(self._graph_sizes, tokens)]
            return self._upload(rows, rows, StepShape(size, size, single_tokens=not chunks))

        ordered = [row for row in rows if row.count == 1]
        paged = first_token = len(ordered)
        batches = []
        self._dense_words = 0
        for group, gather in self._dense_groups(chunks):
            batches.append(self._dense_batch(group, gather, first_token))
            ordered += group
            first_token = batches[-1].tokens.stop
        logits = sum(row.logits for row in rows)
        return self._upload(rows, ordered, StepShape(tokens, paged, gathered_logits=logits, dense=tuple(batches)))

    def _upload(self, rows: Sequence[Row], ordered: Sequence[Row], shape: StepShape) -> Layout:
        words: list[int] = []
        first_logits_of = {}
        first_token = logits_before = 0
        for row in ordered:
            first_logits = first_token + row.count - row.logits if shape.gathered_logits is None else logits_before
            words += (row.slot, row.start, row.count, row.logits, first_token, first_logits)
            first_logits_of[row.slot] = first_logits
            first_token += row.count
            logits_before += row.logits
        self._uploads.put(self._state.rows, 0, words)
        self._uploads.put(self._state.row_count, 0, len(rows))
        result_rows = [first_logits_of[row.slot] + i for row in rows for i in range(row.logits)]
        return Layout(shape, result_rows, [row.slot for row in rows for _ in range(row.logits)])

    def _pages(self, row: Row) -> list[int]:
        return self._slots.pages[row.slot][: ceil_div(row.start + row.count, PAGE_TOKENS)]

    def _dense_groups(self, chunks: Sequence[Row]) -> Iterator[tuple[list[Row], bool]]:
        """The rows whose pages are consecutive; then the others, as many at a time as the workspace can gather."""
        in_place: list[Row] = []
        gathered: list[Row] = []
        page_count = 0
        for row in chunks:
            pages = self._pages(row)
            if pages == list(range(pages[0], pages[0] + len(pages))):
                in_place.append(row)
                continue
            if page_count + len(pages) > self._state.page_table.shape[1]:
                yield gathered, True
                gathered, page_count = [], 0
            gathered.append(row)
            page_count += len(pages)
        yield from ((group, gather) for group, gather in ((gathered, True), (in_place, False)) if group)

    def _dense_batch(self, rows: Sequence[Row], gather: bool, first_token: int) -> DenseBatch:
        pages = [self._pages(row) for row in rows]
        first_pages = accumulate(map(len, pages), initial=0) if gather else [*(own[0] for own in pages), 0]
        query_starts = list(accumulate((row.count for row in rows), initial=0))
        key_lengths = [row.start + row.count for row in rows]
        return DenseBatch(
            tokens=slice(first_token, first_token + query_starts[-1]),
            query_starts=self._indices(query_starts),
            key_starts=self._indices([page * PAGE_TOKENS for page in first_pages]),
            key_lengths=self._indices(key_lengths),
            longest_query=max(row.count for row in rows),
            longest_key=max(key_lengths),
            gathered_pages=self._indices([page for own in pages for page in own]) if gather else None,
        )

    def _indices(self, values: list[int]) -> Tensor:
        start, self._dense_words = self._dense_words, self._dense_words + len(values)
        self._uploads.put(self._state.dense_indices, start, values)
        return self._state.dense_indices[start : self._dense_words]
