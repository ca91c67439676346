"""The scheduler's one view of every cache group. A sequence gets room in all of them, or in none.

The device runs plans in order, so a page is published as soon as a plan computes it. Even that plan's later segments
may read it, since each layer writes all of a step's keys before any token attends.
"""

from collections.abc import Iterable
from typing import NamedTuple

from oarlock.core.plan import PAGE_TOKENS, StepLimits, StepPlan
from oarlock.scheduler.cache.groups.base import CacheGroup, Hit
from oarlock.scheduler.cache.groups.full import FullGroup
from oarlock.scheduler.cache.groups.recurrent import RecurrentGroup
from oarlock.scheduler.cache.groups.window import WindowGroup
from oarlock.scheduler.cache.marks import mark_fork, mark_prompt
from oarlock.scheduler.cache.pages import PagePool
from oarlock.scheduler.cache.prefixes import common_tokens, prefix_digests
from oarlock.scheduler.sequence import Sequence


class Match(NamedTuple):
    tokens: int  # The greatest length from which every group can resume,
    hits: list[Hit]  # with these.
    seen: int  # The greatest that any group has.


class CacheManager:
    def __init__(self, limits: StepLimits, pages: int, prefix_cache: bool) -> None:
        layout, pool = limits.layout, PagePool(pages)
        self._windows = [
            WindowGroup(pool, window, [at for at, each in enumerate(layout.windows) if each == window], limits.tokens)
            for window in dict.fromkeys(layout.windows)
            if window
        ]
        self._recurrent = [RecurrentGroup(pool, layout)] if layout.state_pages else []
        full = [FullGroup(pool)] if None in layout.windows else []
        self._groups: list[CacheGroup] = [*full, *self._windows, *self._recurrent]
        self._pool = pool
        self._prefix_cache = prefix_cache
        self.refused: Sequence | None = None  # Until it may fit. Saves matching a long prompt on every step it waits.

    @property
    def used_pages(self) -> int:
        return self._pool.size - self._pool.available

    def match(self, sequence: Sequence) -> Match:
        digests = self._digests(sequence) if sequence.may_resume else []
        hits: list[Hit] = []
        seen = None
        # A group that can resume from one length may not be able to from a shorter one.
        while not hits or hits[0].tokens != hits[-1].tokens:
            hits = []
            for group in self._groups:
                hits.append(group.match(digests))
                digests = digests[: hits[-1].tokens // PAGE_TOKENS]
            seen = hits[0].tokens if seen is None else seen
        return Match(hits[0].tokens, hits, seen or 0)

    def under_way(self, sequence: Sequence, match: Match, leaders: Iterable[Sequence]) -> tuple[Sequence, int] | None:
        """One of `leaders` that is about to give the sequence a longer hit, and the position that it must pass."""
        digests = self._digests(sequence) if sequence.may_resume else []
        found = [(common_tokens(digests, self._digests(leader)), leader) for leader in leaders]
        common, leader = max(found, key=lambda each: each[0], default=(0, sequence))
        if common <= match.tokens:
            return None
        mark = mark_fork(leader, common, sequence.prefill_end)
        if not self._recurrent:
            return (leader, common - 1) if common > leader.planned else None
        if mark is None or mark <= match.tokens:
            return None
        coming = mark >= leader.planned or digests[mark // PAGE_TOKENS - 1] in self._recurrent[0].planned
        return (leader, mark) if coming else None

    def admit(self, sequence: Sequence, match: Match, slot: int, others: int, plan: StepPlan) -> bool:
        """Gives the sequence `slot`, its hits and room for its prefill, if `others` running ones can still grow."""
        pairs = list(zip(self._groups, match.hits, strict=True))
        spare = sum(group.admission_pages(sequence, hit, others) for group, hit in pairs)
        # All hits are held first, or one group could evict another's.
        if not self._pool.try_hold([page for hit in match.hits for page in hit.pages], spare):
            self.refused = sequence
            return False
        sequence.start(slot, match.tokens)
        if self._digests(sequence):
            mark_prompt(sequence, match.tokens)
            mark_fork(sequence, match.seen, sequence.prefill_end)
        for group, hit in pairs:
            group.admit(sequence, hit, plan)
        sequence.reserved = min(group.reserve(sequence, sequence.prefill_end, plan) for group in self._groups)
        return True

    def reserve(self, sequence: Sequence, end: int, plan: StepPlan) -> bool:
        """Makes room for a running sequence's positions before `end`, if the pool has it."""
        if self._windows:
            self._slide(sequence)
        if sum([group.demand(sequence, end) for group in self._groups]) > self._pool.available:
            return False
        sequence.reserved = min([group.reserve(sequence, end, plan) for group in self._groups])
        return True

    def plan_chunk(self, sequence: Sequence, end: int, plan: StepPlan) -> None:
        """Advances a prefill to `end`, or as near as one segment can go."""
        for group in self._recurrent:
            end = group.plan_snapshot(sequence, end, plan)
        sequence.planned = end
        self._publish(sequence)
        self.refused = None

    def begin_plan(self, plan: StepPlan) -> None:
        if self._recurrent and self._prefix_cache:
            self._recurrent[0].plan_reply_snapshots(plan)

    def end_plan(self, plan: StepPlan) -> None:
        for group in self._recurrent:
            group.end_plan(plan)

    def release(self, sequence: Sequence, finite: bool = True) -> None:
        digests = self._digests(sequence)[: sequence.planned // PAGE_TOKENS] if finite else []
        for group in reversed(self._groups):  # The others are of no use without the first, so they are evicted sooner.
            group.release(sequence, digests)
        self.refused = None

    def withdraw(self, sequence: Sequence) -> None:
        """Takes a sequence's prefixes out of the cache, since they led to a result that is not finite."""
        for group in self._groups:
            group.prefixes.withdraw(sequence.digests)

    def _digests(self, sequence: Sequence) -> list[bytes]:
        return prefix_digests(sequence) if self._prefix_cache and not sequence.request.score else []

    def _slide(self, sequence: Sequence) -> None:
        self._publish(sequence)
        available = self._pool.available
        for window in self._windows:
            window.slide(sequence)
        if self._pool.available > available + sum(
            window.demand(sequence, sequence.reserved + 1) for window in self._windows
        ):
            self.refused = None

    def _publish(self, sequence: Sequence) -> None:
        digests = self._digests(sequence)[sequence.published : sequence.planned // PAGE_TOKENS]
        for group in self._groups:
            group.publish(sequence, sequence.published, digests)
        sequence.published += len(digests)
