"""The free KV pages, kept as runs so that a sequence can get consecutive ones."""

from bisect import bisect_left, insort
from itertools import groupby


class FreeRuns:
    def __init__(self, pages: int) -> None:
        self.count = 0
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []  # (size, start), sorted.
        self._insert(0, pages)

    def has_run(self, count: int, after: int | None, room: int) -> bool:
        """Whether `take` would give one run, and where it starts a new one, all of its room."""
        return self._follows(after, count) or (self.count > 0 and self._by_size[-1][0] >= count + room)

    def take(self, count: int, after: int | None, room: int) -> list[int]:
        """Follows page `after` if `count` pages are free there; else leaves up to `room` free pages to grow into."""
        pages: list[int] = []
        while missing := count - len(pages):
            if after is not None and self._follows(after, missing):
                start = first = after + 1
            else:
                # From the far end of the longest run, since another sequence may be growing into its start.
                size, start = self._by_size[-1]
                first = start + max(size - missing - room, 0)
            stop = self._remove(start)
            end = min(first + missing, stop)
            self._insert(start, first)
            self._insert(end, stop)
            pages += range(first, end)
        return pages

    def give(self, pages: list[int]) -> None:
        for _, neighbours in groupby(enumerate(sorted(pages)), lambda entry: entry[1] - entry[0]):
            run = [page for _, page in neighbours]
            start, stop = run[0], run[-1] + 1
            if start in self._start_of:
                start = self._start_of[start]
                self._remove(start)
            if stop in self._stop_of:
                stop = self._remove(stop)
            self._insert(start, stop)

    def _follows(self, after: int | None, count: int) -> bool:
        return after is not None and self._stop_of.get(after + 1, 0) > after + count

    def _insert(self, start: int, stop: int) -> None:
        if start < stop:
            self._stop_of[start], self._start_of[stop] = stop, start
            insort(self._by_size, (stop - start, start))
            self.count += stop - start

    def _remove(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._start_of[stop], self._by_size[bisect_left(self._by_size, (stop - start, start))]
        self.count -= stop - start
        return stop
