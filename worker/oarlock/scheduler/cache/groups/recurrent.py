"""The cache of recurrent blocks: a running state for each sequence, and snapshots from which others resume.

A running state is a checkpoint and a ring of the inputs since. A prompt's snapshots are written as its chunks pass its
marks. When a sequence stops, its checkpoint becomes one more, with no copy. But a next turn may not repeat a reply to
its very end, so while memory is ample a reply's checkpoint is also copied now and then.
"""

from oarlock.core.cache import checkpoint_of
from oarlock.core.layout import PoolLayout
from oarlock.core.plan import PAGE_TOKENS, STATE_TABLE, PageCopy, PageGrant, Snapshot, StepPlan
from oarlock.scheduler.cache.groups.base import NO_HIT, CacheGroup, Hit
from oarlock.scheduler.cache.marks import MOST_RECOMPUTED
from oarlock.scheduler.cache.pages import PagePool
from oarlock.scheduler.cache.prefixes import prefix_digests
from oarlock.scheduler.sequence import Sequence

_REPLY_SPACING = 64  # Of a reply's snapshots. Only the latest two are kept,
_REPLY_MARGIN = 48  # and at its end only the later one that is so many tokens back.
_AMPLE_SNAPSHOTS = 4  # For each running sequence. With less room, those of replies would push all else out.


class RecurrentGroup(CacheGroup):
    def __init__(self, pool: PagePool, layout: PoolLayout) -> None:
        super().__init__(pool)
        self._state_pages, self._snapshot_pages = layout.state_pages, layout.snapshot_pages
        self._states: dict[Sequence, list[int]] = {}  # The checkpoint's bundle, and any ring's.
        self._in_reply: dict[Sequence, list[int]] = {}  # Where its reply began, then its snapshots since.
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
        self._in_reply[sequence] = [checkpoint_of(sequence.prefill_end)]
        plan.grants.append(PageGrant(sequence.slot, 0, [page for bundle in bundles for page in bundle], STATE_TABLE))
        if hit.pages:
            plan.copies.append(PageCopy(self.pool.bundles[hit.pages[0]], bundles[0]))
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

    def plan_reply_snapshots(self, plan: StepPlan) -> None:
        """Before any of the plan's segments."""
        for sequence, positions in self._in_reply.items():
            if (position := checkpoint_of(sequence.final_length)) < positions[-1] + _REPLY_SPACING:
                continue
            positions.append(position)
            digests = prefix_digests(sequence)
            if len(positions) > 3:
                self._drop(digests, positions.pop(1))
            ample = self.pool.available >= _AMPLE_SNAPSHOTS * self._snapshot_pages * len(self._states)
            if ample and (digest := digests[position // PAGE_TOKENS - 1]) not in self.planned:
                (pages,) = self.pool.take_bundles(1, self._snapshot_pages)
                plan.copies.append(PageCopy(self.pool.bundles[self._states[sequence][0]], pages))
                self.planned[digest] = pages[0]

    def end_plan(self, plan: StepPlan) -> None:
        bundles = list(self.planned.values())
        if plan.segments:  # Or it is never run.
            self.prefixes.publish(list(self.planned), bundles)
        self.pool.release(bundles)
        self.planned.clear()

    def publish(self, sequence: Sequence, first: int, digests: list[bytes]) -> None:
        """Only snapshots can be resumed from."""

    def release(self, sequence: Sequence, digests: list[bytes]) -> None:
        state, position = self._states.pop(sequence), checkpoint_of(sequence.final_length)
        in_reply = self._in_reply.pop(sequence)[1:]
        kept = [each for each in in_reply if each + _REPLY_MARGIN <= len(sequence.tokens)][-1:]
        for each in set(in_reply) - set(kept):
            self._drop(digests, each)
        latest = sequence.marks[0]
        for mark in sequence.marks[1:] + kept:
            if (bundle := self._find(digests, mark)) is not None:
                self.pool.touch(bundle)
                latest = mark
        # Steps in flight may have taken the checkpoint past the sequence's last token.
        if latest < position <= len(digests) * PAGE_TOKENS:
            self.prefixes.publish([digests[position // PAGE_TOKENS - 1]], state)
            self.pool.release(state, likely=len(sequence.tokens) - latest > MOST_RECOMPUTED)
        else:
            self.pool.release(state)

    def _find(self, digests: list[bytes], position: int) -> int | None:
        count = position // PAGE_TOKENS
        return self.prefixes.find(digests[count - 1]) if count <= len(digests) else None

    def _drop(self, digests: list[bytes], position: int) -> None:
        self.prefixes.withdraw(digests[position // PAGE_TOKENS - 1 : position // PAGE_TOKENS])
