"""The cache of blocks that read only their latest positions. Pages go back to the pool as the window leaves them.

The blocks fill several page tables, so 16 positions take a bundle, with a page for each table.
"""

from dataclasses import dataclass

from oarlock.core.layout import table_pages
from oarlock.core.plan import PAGE_TOKENS, PageGrant, StepPlan
from oarlock.scheduler.cache.groups.base import NO_HIT, CacheGroup, Hit
from oarlock.scheduler.cache.marks import MOST_RECOMPUTED
from oarlock.scheduler.cache.pages import PagePool, page_count
from oarlock.scheduler.sequence import Sequence


@dataclass(slots=True)
class _Held:
    first: int  # The place in the sequence of the first of them.
    bundles: list[int]

    @property
    def stop(self) -> int:
        return self.first + len(self.bundles)


class WindowGroup(CacheGroup):
    def __init__(self, pool: PagePool, window: int, tables: list[int], step_tokens: int) -> None:
        super().__init__(pool)
        self._window = window
        self._tables = tables
        self._step_tokens = step_tokens
        self._held: dict[Sequence, _Held] = {}

    def match(self, digests: list[bytes]) -> Hit:
        stop = len(digests)
        bundles: list[int] = []
        for place in reversed(range(stop)):
            if place < self._first_read(stop * PAGE_TOKENS):
                break
            if (bundle := self.prefixes.find(digests[place])) is None:
                stop, bundles = place, []
            else:
                bundles.append(bundle)
        return Hit(stop * PAGE_TOKENS, bundles[::-1]) if stop else NO_HIT

    def admission_pages(self, sequence: Sequence, hit: Hit, others: int) -> int:
        chunk = min(self._step_tokens, sequence.prefill_end - hit.tokens)
        return len(self._tables) * (table_pages(self._window, sequence.prefill_end, chunk) - len(hit.pages) + others)

    def admit(self, sequence: Sequence, hit: Hit, plan: StepPlan) -> None:
        held = self._held[sequence] = _Held(hit.tokens // PAGE_TOKENS - len(hit.pages), [])
        self._grant(sequence, held, [self.pool.bundles[first] for first in hit.pages], plan)

    def demand(self, sequence: Sequence, end: int) -> int:
        return len(self._tables) * self._missing(sequence, end)

    def reserve(self, sequence: Sequence, end: int, plan: StepPlan) -> int:
        held = self._held[sequence]
        self._grant(sequence, held, self.pool.take_bundles(self._missing(sequence, end), len(self._tables)), plan)
        return held.stop * PAGE_TOKENS

    def slide(self, sequence: Sequence) -> None:
        """Gives back what no segment that is still to be planned reads. Only what precedes a mark is worth keeping."""
        held = self._held[sequence]
        # A draft model may go back to the position before the latest token.
        places = range(held.first, self._first_read(min(sequence.planned, len(sequence.tokens) - 2)))
        spans = [range(self._first_read(mark), page_count(mark + MOST_RECOMPUTED)) for mark in sequence.marks if mark]
        left: dict[bool, list[int]] = {False: [], True: []}
        for place, bundle in zip(places, held.bundles, strict=False):
            left[any(place in span for span in spans)].append(bundle)
        for likely, bundles in left.items():
            self.pool.release(bundles, likely)
        held.first += len(places)
        del held.bundles[: len(places)]

    def publish(self, sequence: Sequence, first: int, digests: list[bytes]) -> None:
        held = self._held[sequence]
        start = max(first, held.first)
        self.prefixes.publish(digests[start - first :], held.bundles[start - held.first :])

    def release(self, sequence: Sequence, digests: list[bytes]) -> None:
        self.publish(sequence, 0, digests)
        self.pool.release(self._held.pop(sequence).bundles)

    def _first_read(self, position: int) -> int:
        """The place of the earliest page that this position reads."""
        return max(position + 1 - self._window, 0) // PAGE_TOKENS

    def _missing(self, sequence: Sequence, end: int) -> int:
        return max(page_count(min(end, sequence.planned + self._step_tokens)) - self._held[sequence].stop, 0)

    def _grant(self, sequence: Sequence, held: _Held, bundles: list[list[int]], plan: StepPlan) -> None:
        for table, pages in zip(self._tables, zip(*bundles, strict=True), strict=False):
            plan.grants.append(PageGrant(sequence.slot, held.stop, list(pages), table))
        held.bundles += [bundle[0] for bundle in bundles]
