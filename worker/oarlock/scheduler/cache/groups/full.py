"""The cache of blocks that keep every position."""

from oarlock.core.plan import PAGE_TOKENS, PageGrant, StepPlan
from oarlock.scheduler.cache.groups.base import CacheGroup, Hit
from oarlock.scheduler.cache.pages import PagePool, page_count
from oarlock.scheduler.sequence import Sequence

_GROWTH_PAGES = 64  # At most this many are left free after a sequence's pages, so that they stay consecutive.


class FullGroup(CacheGroup):
    def __init__(self, pool: PagePool) -> None:
        super().__init__(pool)
        self._pages: dict[Sequence, list[int]] = {}

    def match(self, digests: list[bytes]) -> Hit:
        pages = self.prefixes.leading_pages(digests)
        return Hit(len(pages) * PAGE_TOKENS, pages)

    def admission_pages(self, sequence: Sequence, hit: Hit, others: int) -> int:
        return page_count(sequence.prefill_end) - len(hit.pages) + others

    def admit(self, sequence: Sequence, hit: Hit, plan: StepPlan) -> None:
        self._pages[sequence] = hit.pages
        if hit.pages:
            plan.grants.append(PageGrant(sequence.slot, 0, hit.pages.copy()))

    def demand(self, sequence: Sequence, end: int) -> int:
        return max(page_count(end) - len(self._pages[sequence]), 0)

    def reserve(self, sequence: Sequence, end: int, plan: StepPlan) -> int:
        pages = self._pages[sequence]
        granted, total = len(pages), page_count(end)
        if total > granted:
            room = min(page_count(sequence.end) - total, _GROWTH_PAGES)
            taken = self.pool.take(total - granted, pages[-1] if pages else None, room)
            plan.grants.append(PageGrant(sequence.slot, granted, taken))
            pages += taken
        return len(pages) * PAGE_TOKENS

    def publish(self, sequence: Sequence, first: int, digests: list[bytes]) -> None:
        self.prefixes.publish(digests, self._pages[sequence][first : first + len(digests)])

    def release(self, sequence: Sequence, digests: list[bytes]) -> None:
        self.publish(sequence, 0, digests)  # From the start: a copy that another sequence offered may be gone.
        self.pool.release(self._pages.pop(sequence))
