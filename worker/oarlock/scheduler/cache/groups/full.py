"""The cache of blocks that keep every position."""

from oarlock.core.plan import PAGE_TOKENS, PageGrant, StepPlan
from oarlock.scheduler.cache.groups.base import CacheGroup, Hit
from oarlock.scheduler.cache.pages import PagePool, page_count
from oarlock.scheduler.sequence import Sequence

_GROWTH_PAGES = 64  # At most this many are left free after a sequence's pages, so that they stay consecutive.


class FullGroup(CacheGroup):
    def __init__(self, pool: PagePool, table: int = 0) -> None:
        super().__init__(pool)
        self._table = table
        self._pages: dict[Sequence, list[int]] = {}

    def match(self, digests: list[bytes]) -> Hit:
        pages = self.prefixes.leading_pages(digests)
        return Hit(len(pages) * PAGE_TOKENS, pages)

    def demand(self, sequence: Sequence, end: int, hit: Hit) -> int:
        return max(page_count(end) - len(self._pages.get(sequence, hit.pages)), 0)

    def reserve(self, sequence: Sequence, end: int, hit: Hit, plan: StepPlan) -> int:
        pages = self._pages.setdefault(sequence, [])
        granted, total = len(pages), page_count(end)
        if total > granted:
            pages += hit.pages
            room = min(page_count(sequence.end) - total, _GROWTH_PAGES)
            pages += self.pool.take(total - len(pages), pages[-1] if pages else None, room)
            plan.grants.append(PageGrant(sequence.slot, granted, pages[granted:], self._table))
        return len(pages) * PAGE_TOKENS

    def advance(self, sequence: Sequence, computed: int, digests: list[bytes]) -> None:
        self.prefixes.publish(digests, self._pages[sequence])

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self._pages.pop(sequence))
