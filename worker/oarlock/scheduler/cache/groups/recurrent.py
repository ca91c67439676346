"""The cache of recurrent blocks: a running state for each sequence."""

from oarlock.core.plan import STATE_TABLE, PageGrant, StepPlan
from oarlock.scheduler.cache.groups.base import NO_HIT, CacheGroup, Hit
from oarlock.scheduler.cache.pages import PagePool
from oarlock.scheduler.sequence import Sequence


class RecurrentGroup(CacheGroup):
    def __init__(self, pool: PagePool, state_pages: int) -> None:
        super().__init__(pool)
        self._state_pages = state_pages
        self._pages: dict[Sequence, list[int]] = {}

    def match(self, digests: list[bytes]) -> Hit:
        return NO_HIT

    def demand(self, sequence: Sequence, end: int, hit: Hit) -> int:
        return 0 if sequence in self._pages else self._state_pages

    def reserve(self, sequence: Sequence, end: int, hit: Hit, plan: StepPlan) -> int:
        if sequence not in self._pages:
            self._pages[sequence] = self.pool.take(self._state_pages, None, 0)
            plan.grants.append(PageGrant(sequence.slot, 0, self._pages[sequence], STATE_TABLE))
        return sequence.end

    def advance(self, sequence: Sequence, computed: int, digests: list[bytes]) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._pages.pop(sequence))
