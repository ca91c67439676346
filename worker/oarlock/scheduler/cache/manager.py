"""The scheduler's one view of every cache group. A sequence gets room in all of them, or in none."""

from collections.abc import Callable, Iterable
from functools import partial

from oarlock.core.layout import PoolLayout
from oarlock.core.plan import PAGE_TOKENS, StepPlan
from oarlock.scheduler.cache.groups.base import NO_HIT, CacheGroup, Hit
from oarlock.scheduler.cache.groups.full import FullGroup
from oarlock.scheduler.cache.groups.recurrent import RecurrentGroup
from oarlock.scheduler.cache.pages import PagePool
from oarlock.scheduler.cache.prefixes import prefix_digests
from oarlock.scheduler.sequence import Sequence

GroupFactory = Callable[[PagePool], CacheGroup]


def groups_for(layout: PoolLayout) -> list[GroupFactory]:
    """The groups that hold a model's caches. A window keeps every position."""
    groups: list[GroupFactory] = [partial(FullGroup, table=table) for table in range(len(layout.windows))]
    return groups + [partial(RecurrentGroup, state_pages=layout.state_pages)] * bool(layout.state_pages)


class CacheManager:
    def __init__(self, groups: Iterable[GroupFactory], pages: int, prefix_cache: bool) -> None:
        self._pool = PagePool(pages)
        self._groups = [make(self._pool) for make in groups]
        self._prefix_cache = prefix_cache
        self.refused: Sequence | None = None  # Until it may fit. Saves matching a long prompt on every step it waits.

    @property
    def used_pages(self) -> int:
        return self._pool.size - self._pool.available

    def match(self, sequence: Sequence) -> list[Hit]:
        """Each group's hit, all at the greatest length from which every group can resume."""
        digests = prefix_digests(sequence) if self._prefix_cache and not sequence.request.score else []
        while True:  # A group that can resume from one length may not be able to from a shorter one.
            hits = [group.match(digests) for group in self._groups]
            shortest = min(hit.tokens for hit in hits)
            if all(hit.tokens == shortest for hit in hits):
                return hits
            digests = digests[: shortest // PAGE_TOKENS]

    def admit(self, sequence: Sequence, hits: list[Hit], slot: int, others: int, plan: StepPlan) -> bool:
        """Gives the sequence `slot`, its hits and room for its prefill, if `others` running ones can still grow."""
        end, pairs = sequence.prefill_end, list(zip(self._groups, hits, strict=True))
        # A spare page for each, or the newcomer would be preempted as soon as one of them grew.
        spare = sum(group.demand(sequence, end, hit) + others for group, hit in pairs)
        # All hits are held first, or one group could evict another's.
        if not self._pool.try_hold([page for hit in hits for page in hit.pages], spare):
            self.refused = sequence
            return False
        sequence.slot = slot
        sequence.reserved = min(group.reserve(sequence, end, hit, plan) for group, hit in pairs)
        return True

    def reserve(self, sequence: Sequence, end: int, plan: StepPlan) -> bool:
        """Makes room for a running sequence's positions before `end`, if the pool has it."""
        if sum([group.demand(sequence, end, NO_HIT) for group in self._groups]) > self._pool.available:
            return False
        sequence.reserved = min([group.reserve(sequence, end, NO_HIT, plan) for group in self._groups])
        return True

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Committed steps have computed so many positions. They are published once they have given a finite result."""
        publish = self._prefix_cache and sequence.finite
        digests = prefix_digests(sequence)[: computed // PAGE_TOKENS] if publish else []
        for group in self._groups:
            group.advance(sequence, computed, digests)
        if sequence.finite:
            self.refused = None

    def release(self, sequence: Sequence) -> None:
        if sequence.finite:  # Then committed steps have computed every position before its last token.
            self.advance(sequence, len(sequence.tokens) - 1)
        for group in self._groups:
            group.release(sequence)
        sequence.reserved, sequence.finite = 0, False
        self.refused = None

    def withdraw(self, sequence: Sequence) -> None:
        """Takes a sequence's prefixes out of the cache, since they led to a result that is not finite."""
        for group in self._groups:
            group.prefixes.withdraw(sequence.digests)
