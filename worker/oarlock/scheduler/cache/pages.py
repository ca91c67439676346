"""The pool that all cache groups share. A page is free, held by sequences, or evictable: cached and held by none.

Pages that are useful only together form a *bundle*, which is held, cached and evicted under its first page's number.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable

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
        self.bundles: dict[int, list[int]] = {}
        self.on_evict: list[Callable[[list[int]], None]] = []  # Each is told of pages that are no longer cached.
        self._slack = int(pages * _SLACK_SHARE)
        self._free = FreeRuns(pages)
        self._holders = [0] * pages
        self._sizes = [1] * pages  # Of the bundle that each begins.
        self._cached: set[int] = set()
        # The evictable ones, least recently used first. All that are unlikely to be used again go before the others.
        self._unlikely: OrderedDict[int, None] = OrderedDict()
        self._likely: OrderedDict[int, None] = OrderedDict()
        self._evictable_count = 0

    @property
    def available(self) -> int:
        return self._free.count + self._evictable_count

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def try_hold(self, cached: list[int], spare: int) -> bool:
        """Holds cached pages, unless fewer than `spare` would then be available."""
        evictable = [page for page in cached if not self._holders[page]]
        if self._count(evictable) + spare > self.available:
            return False
        self._unlist(evictable)
        for page in cached:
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

    def take_bundles(self, count: int, size: int) -> list[list[int]]:
        """Holds `count` bundles, each of `size` of the available pages."""
        self._evict(count * size - self._free.count)
        pages = self._free.take(count * size, None, 0)
        bundles = [pages[first : first + size] for first in range(0, len(pages), size)]
        for bundle in bundles:
            self.bundles[bundle[0]], self._sizes[bundle[0]], self._holders[bundle[0]] = bundle, size, 1
        return bundles

    def release(self, pages: list[int], likely: bool = True) -> None:
        """`likely` says whether a later sequence may be expected to want those that are cached."""
        holders, cached = self._holders, self._cached
        kept: list[int] = []
        freed: list[int] = []
        for page in reversed(pages):  # A tail is useless without its head, so it is evicted first.
            holders[page] -= 1
            if not holders[page]:
                (kept if page in cached else freed).append(page)
        (self._likely if likely else self._unlikely).update(dict.fromkeys(kept))
        self._evictable_count += self._count(kept)
        self._give_back(freed)

    def keep(self, pages: list[int]) -> None:
        """Marks held pages as cached, so that their release makes them evictable and not free."""
        self._cached.update(pages)

    def touch(self, page: int) -> None:
        """Counts as a use."""
        if page in self._likely:
            self._likely.move_to_end(page)

    def discard(self, pages: list[int]) -> None:
        """Evicts cached pages now. One that is held becomes free at its release."""
        evictable = [page for page in pages if not self._holders[page]]
        self._unlist(evictable)
        self._cached.difference_update(pages)
        for forget in self.on_evict:
            forget(pages)
        self._give_back(evictable)

    def _evict(self, count: int) -> None:
        pages = []
        for order in (self._unlikely, self._likely) if count > 0 else ():
            for page in order:
                if count <= 0:
                    break
                pages.append(page)
                count -= self._sizes[page]
        if pages:
            self.discard(pages)

    def _count(self, pages: Iterable[int]) -> int:
        return sum(map(self._sizes.__getitem__, pages))

    def _unlist(self, evictable: list[int]) -> None:
        for page in evictable:
            del (self._likely if page in self._likely else self._unlikely)[page]
        self._evictable_count -= self._count(evictable)

    def _give_back(self, pages: list[int]) -> None:
        for first in self.bundles.keys() & pages if self.bundles else ():
            self._sizes[first] = 1
            pages += self.bundles.pop(first)[1:]
        self._free.give(pages)
