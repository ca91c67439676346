"""Which waiting sequence starts next.

The client with the fewest running sequences goes first, and clients with equally many take turns. A client's own
sequences go by priority, then by when they are due. Between clients a priority is only a head start of so many turns,
so none can keep another waiting for ever.
"""

import itertools
from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from oarlock.scheduler.sequence import Sequence

_order = attrgetter("order")


@dataclass(slots=True)
class _Line:
    turn: int  # How many sequences had started when this client last started one, or began to wait.
    sequences: list[Sequence] = field(default_factory=list)


class FairQueue:
    def __init__(self) -> None:
        self._lines: dict[int, _Line] = {}  # By client, as is the next. Neither keeps an empty entry.
        self._running: Counter[int] = Counter()
        self._arrivals = itertools.count(1)
        self._turn = 0
        self._head: Sequence | None = None  # Kept, since a full server asks on every step.

    def __len__(self) -> int:
        return sum(len(line.sequences) for line in self._lines.values())

    def first(self, count: int) -> list[Sequence]:
        """The head of each client's line in their order, then the second of each, and so on."""
        lines = [line.sequences[:count] for line in sorted(self._lines.values(), key=self._rank)[:count]]
        return [sequence for turn in itertools.zip_longest(*lines) for sequence in turn if sequence][:count]

    def head(self) -> Sequence | None:
        if self._head is None and self._lines:
            self._head = min(self._lines.values(), key=self._rank).sequences[0]
        return self._head

    def add(self, sequence: Sequence, resumed: bool) -> None:
        """A resumed one is in the middle of its stream, and goes to the front of its client's line."""
        request, arrival = sequence.request, next(self._arrivals)
        sequence.order = (0, 0, 0.0, -arrival) if resumed else (1, request.priority, request.due, arrival)
        self.put_back(sequence)

    def put_back(self, sequence: Sequence) -> None:
        """At the place in its line that it had when it was removed."""
        insort(self._lines.setdefault(sequence.request.client, _Line(self._turn)).sequences, sequence, key=_order)
        self._head = None

    def remove(self, sequence: Sequence) -> None:
        sequences = self._lines[sequence.request.client].sequences
        del sequences[bisect_left(sequences, sequence.order, key=_order)]
        if not sequences:
            del self._lines[sequence.request.client]
        self._head = None

    def start(self, sequence: Sequence) -> None:
        self._turn += 1
        self._lines[sequence.request.client].turn = self._turn
        self._running[sequence.request.client] += 1
        self.remove(sequence)

    def stop(self, sequence: Sequence) -> None:
        client = sequence.request.client
        self._running[client] -= 1
        if not self._running[client]:
            del self._running[client]
        self._head = None

    def client_to_yield_to(self, sequence: Sequence) -> int | None:
        """One that could give up a sequence and still run no fewer than this one's client."""
        enough = self._running[sequence.request.client] + 2
        if max(self._running.values(), default=0) < enough:
            return None
        return self._running.most_common(1)[0][0]

    def _rank(self, line: _Line) -> tuple[object, ...]:
        first = line.sequences[0]
        return self._running[first.request.client], line.turn + first.request.priority, first.order
