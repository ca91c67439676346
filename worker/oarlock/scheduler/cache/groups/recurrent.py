"""The cache of recurrent blocks: a running state for each sequence, and snapshots from which others resume.

A running state is a checkpoint and a ring of the inputs since. A prompt's snapshots are written as its chunks pass its
marks. When a sequence stops, its checkpoint becomes one more, with no copy.
"""

from oarlock.core.cache import checkpoint_of
from oarlock.core.layout import PoolLayout
from oarlock.core.plan import PAGE_TOKENS, STATE_TABLE, PageGrant, Restore, Snapshot, StepPlan
from oarlock.scheduler.cache.groups.base import NO_HIT, CacheGroup, Hit
from oarlock.scheduler.cache.marks import MOST_RECOMPUTED
from oarlock.scheduler.cache.pages import PagePool
from oarlock.scheduler.sequence import Sequence

_RING_TOKENS = 2 * PAGE_TOKENS  # A sequence ends at most so far past its checkpoint.


class RecurrentGroup(CacheGroup):
    def __init__(self, pool: PagePool, layout: PoolLayout) -> None:
        super().__init__(pool)
        self._state_pages, self._snapshot_pages = layout.state_pages, layout.snapshot_pages
        self._states: dict[Sequence, list[int]] = {}  # The checkpoint's bundle, and any ring's.
        self.planned: dict[bytes, int] = {}  # Snapshots that the present plan writes, and so cannot restore.

    def match(self, digests: list[bytes]) -> Hit:
        for count in range(len(digests), 0, -1):
            if (bundle := self.prefixes.find(digests[count - 1])) is not None:
                return Hit(count * PAGE_TOKENS, [bundle])
        return NO_HIT

    def admission_pages(self, sequence: Sequence, hit: Hit, others: int) -> int:
        return self._state_pages

    def admit(self, sequence: Sequence, hit: Hit, plan: StepPlan) -> None:
        sizes = self._snapshot_pages, self._state_pages - self._snapshot_pages
        bundles = [self.pool.take_bundles(1, size)[0] for size in sizes if size]
        self._states[sequence] = [bundle[0] for bundle in bundles]
        plan.grants.append(PageGrant(sequence.slot, 0, [page for bundle in bundles for page in bundle], STATE_TABLE))
        if hit.pages:
            plan.restores.append(Restore(self.pool.bundles[hit.pages[0]], bundles[0]))
            self.pool.release(hit.pages)

    def demand(self, sequence: Sequence, end: int) -> int:
        return 0

    def reserve(self, sequence: Sequence, end: int, plan: StepPlan) -> int:
        return sequence.end

    def plan_snapshot(self, sequence: Sequence, end: int, plan: StepPlan) -> int:
        """For the sequence's next chunk. Returns that chunk's end, which is sooner if it would pass a second mark."""
        marks = [mark for mark in sequence.marks[1:] if sequence.planned <= mark < end]
        if not marks or self.pool.available < self._snapshot_pages:
            return end
        if (digest := sequence.digests[marks[0] // PAGE_TOKENS - 1]) not in self.planned:
            (pages,) = self.pool.take_bundles(1, self._snapshot_pages)
            plan.snapshots.append(Snapshot(sequence.slot, marks[0], pages))
            self.planned[digest] = pages[0]
        return marks[1] if marks[1:] else end

    def end_plan(self) -> None:
        bundles = list(self.planned.values())
        self.prefixes.publish(list(self.planned), bundles)
        self.pool.release(bundles)
        self.planned.clear()

    def publish(self, sequence: Sequence, first: int, digests: list[bytes]) -> None:
        """Only snapshots can be resumed from."""

    def release(self, sequence: Sequence, digests: list[bytes]) -> None:
        state, position = self._states.pop(sequence), checkpoint_of(sequence.final_length)
        marks = [mark for mark in sequence.marks if mark <= len(digests) * PAGE_TOKENS]
        for mark in marks[1:]:
            if (bundle := self.prefixes.find(digests[mark // PAGE_TOKENS - 1])) is not None:
                self.pool.touch(bundle)
        # Steps in flight may have taken it past the sequence's last token.
        if digests and marks[-1] < position <= len(digests) * PAGE_TOKENS:
            self.prefixes.publish([digests[position // PAGE_TOKENS - 1]], state)
            self.pool.release(state, likely=position + _RING_TOKENS - marks[-1] > MOST_RECOMPUTED)
        else:
            self.pool.release(state)
