"""The KV pool. A page is free, held by sequences, or evictable: in the prefix cache and held by none."""

from collections import OrderedDict

from oarlock.scheduler.cache.free_runs import FreeRuns

_SLACK_SHARE = 1 / 8  # How much of the pool may be evicted early, so that free pages form runs.
_EARLY_EVICTIONS = 2  # Tries for each allocation, which bounds its cost.


class PagePool:
    def __init__(self, pages: int) -> None:
        self.size = pages
        self._slack = int(pages * _SLACK_SHARE)
        self._free = FreeRuns(pages)
        self._holders = [0] * pages
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @property
    def available(self) -> int:
        return self._free.count + len(self._evictable)

    def match(self, digests: list[bytes]) -> list[int]:
        """The cached pages of the longest prefix."""
        pages = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def acquire(self, cached: list[int], count: int, room: int, spare: int) -> list[int] | None:
        """Holds `cached` and `count` more pages, unless fewer than `spare` would then be available."""
        if sum(page in self._evictable for page in cached) + count + spare > self.available:
            return None
        for page in cached:
            self._evictable.pop(page, None)
            self._holders[page] += 1
        return cached + self.take(count, cached[-1] if cached else None, room)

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
            if page in self._digest_of:
                self._evictable[page] = None
            else:
                freed.append(page)
        self._free.give(freed)

    def publish(self, digests: list[bytes], pages: list[int]) -> None:
        """Offers the first of a sequence's pages to others. A page whose content is already cached stays private."""
        for digest, page in zip(digests, pages, strict=False):
            if self._page_of.setdefault(digest, page) == page:
                self._digest_of[page] = digest

    def withdraw(self, digests: list[bytes]) -> None:
        """Takes pages out of the cache. Whoever holds one keeps it."""
        pages = [self._page_of.pop(digest) for digest in digests if digest in self._page_of]
        for page in pages:
            del self._digest_of[page]
            self._evictable.pop(page, None)
        self._free.give([page for page in pages if not self._holders[page]])

    def _evict(self, count: int) -> None:
        pages = [self._evictable.popitem(last=False)[0] for _ in range(min(count, len(self._evictable)))]
        for page in pages:
            del self._page_of[self._digest_of.pop(page)]
        self._free.give(pages)
