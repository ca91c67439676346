"""The pool that all cache groups share. A page is free, held by sequences, or evictable: cached and held by none."""

from collections import OrderedDict
from collections.abc import Callable

from oarlock.core.arithmetic import ceil_div
from oarlock.core.plan import PAGE_TOKENS
from oarlock.scheduler.cache.free_runs import FreeRuns

_SLACK_SHARE = 1 / 8  # How much of the pool may be evicted early, so that free pages form runs.
_EARLY_EVICTIONS = 2  # Tries for each allocation, which bounds its cost.


def page_count(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


class PagePool:
    def __init__(self, pages: int) -> None:
        self.size = pages
        self.on_evict: list[Callable[[list[int]], None]] = []  # Each is told of pages that are no longer cached.
        self._slack = int(pages * _SLACK_SHARE)
        self._free = FreeRuns(pages)
        self._holders = [0] * pages
        self._cached: set[int] = set()
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @property
    def available(self) -> int:
        return self._free.count + len(self._evictable)

    def try_hold(self, cached: list[int], spare: int) -> bool:
        """Holds cached pages, unless fewer than `spare` would then be available."""
        if sum(page in self._evictable for page in cached) + spare > self.available:
            return False
        for page in cached:
            self._evictable.pop(page, None)
            self._holders[page] += 1
        return True

    def take(self, count: int, after: int | None, room: int) -> list[int]:
        """Holds `count` of the available pages, placed as FreeRuns.take places them."""
        self._evict(count - self._free.count)
        # Evicting no more than is needed would in time scatter every sequence, a page here and a page there.
        for _ in range(_EARLY_EVICTIONS):
            if self._free.has_run(count, after, room):
                break
            self._evict(min(count + room, count + self._slack - self._free.count))
        pages = self._free.take(count, after, room)
        for page in pages:
            self._holders[page] = 1
        return pages

    def release(self, pages: list[int]) -> None:
        freed = []
        for page in reversed(pages):  # A tail is useless without its head, so it is evicted first.
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._cached:
                self._evictable[page] = None
            else:
                freed.append(page)
        self._free.give(freed)

    def keep(self, pages: list[int]) -> None:
        """Marks held pages as cached, so that their release makes them evictable and not free."""
        self._cached.update(pages)

    def discard(self, pages: list[int]) -> None:
        """Evicts cached pages now. One that is held becomes free at its release."""
        for page in pages:
            self._evictable.pop(page, None)
        self._uncache(pages)
        self._free.give([page for page in pages if not self._holders[page]])

    def _evict(self, count: int) -> None:
        if count > 0 and self._evictable:
            pages = [self._evictable.popitem(last=False)[0] for _ in range(min(count, len(self._evictable)))]
            self._uncache(pages)
            self._free.give(pages)

    def _uncache(self, pages: list[int]) -> None:
        self._cached.difference_update(pages)
        for forget in self.on_evict:
            forget(pages)
