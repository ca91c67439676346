"""Chooses each request's replica, and another when that one is lost.

Any of a lost replica's requests may have been the cause. One that sees two losses in a row is a suspect, and is tried
alone on an empty replica. A few tokens there clear it; two more losses end it.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Protocol

from oarlock.core.requests import Output, Request
from oarlock.serving.errors import CallError, ErrorKind
from oarlock.serving.fleet.prefixes import RecentPrefixes, page_keys
from oarlock.serving.fleet.replica import Replica

_FAILURES_TO_SUSPECT = 2
_FAILURES_TO_END = 4
_CLEARING_TOKENS = 8
_TOKENS_A_REQUEST = 256  # An open request counts against a replica as much as this many prompt tokens that it lacks.


class Recipient(Protocol):
    def note_start(self) -> None: ...

    def add(self, index: int, output: Output) -> None: ...

    def fail(self, error: CallError) -> None: ...


@dataclass(slots=True, eq=False)
class TrackedRequest:
    """A request as the driver remembers it, which is enough to continue it on any replica."""

    request: Request
    recipient: Recipient
    index: int  # Among the recipient's requests.
    id: int = -1  # A new one each time it is sent to a replica, so that outputs of an earlier run are ignored.
    output_ids: list[int] = field(default_factory=list)
    failures: int = 0  # Replicas lost under it, with too few tokens between them to clear it.
    tokens_at_failure: int = 0


class Router:
    def __init__(self) -> None:
        self.replicas: dict[Replica, RecentPrefixes] = {}  # Those that are up.
        self._waiting: OrderedDict[TrackedRequest, None] = OrderedDict()
        self._suspects: OrderedDict[TrackedRequest, None] = OrderedDict()
        self._trials: dict[Replica, TrackedRequest] = {}
        self._ids = itertools.count()

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._suspects)

    def submit(self, tracked: TrackedRequest) -> None:
        self._waiting[tracked] = None
        self.dispatch()

    def cancel(self, tracked: TrackedRequest) -> None:
        """Does nothing for a request that has ended."""
        self._waiting.pop(tracked, None)
        self._suspects.pop(tracked, None)
        for replica in self.replicas:
            replica.cancel(tracked)

    def add(self, replica: Replica) -> None:
        self.replicas[replica] = RecentPrefixes(replica.ready.kv_tokens)
        self.dispatch()

    def remove(self, replica: Replica) -> None:
        self.replicas.pop(replica, None)
        self._trials.pop(replica, None)
        ended = []
        for tracked in replica.requests.values():
            tracked.failures = 1 if _is_cleared(tracked) else tracked.failures + 1
            tracked.tokens_at_failure = len(tracked.output_ids)
            if tracked.failures == _FAILURES_TO_END:
                ended.append(tracked)
            else:
                (self._waiting if tracked.failures < _FAILURES_TO_SUSPECT else self._suspects)[tracked] = None
        replica.requests.clear()
        for tracked in ended:
            message = f"{_FAILURES_TO_END} replicas in a row failed while running this request"
            tracked.recipient.fail(CallError(ErrorKind.INTERNAL, message))
        self.dispatch()

    def fail_waiting(self, error: CallError) -> None:
        for tracked in [*self._waiting, *self._suspects]:
            tracked.recipient.fail(error)

    def dispatch(self) -> None:
        """Sends what can be sent. Call it whenever a replica has given outputs."""
        if self._suspects or self._trials:
            self._hold_trials()
        if self._waiting and (candidates := [replica for replica in self.replicas if replica not in self._trials]):
            while self._waiting:
                tracked, _ = self._waiting.popitem(last=False)
                self._choose(tracked, candidates).submit(tracked, next(self._ids))

    def _hold_trials(self) -> None:
        for replica, tracked in list(self._trials.items()):
            if replica.requests and _is_cleared(tracked):
                replica.cancel(tracked)
                self._waiting[tracked] = None
            if not replica.requests:
                del self._trials[replica]
        for replica in self.replicas:
            while self._suspects and not replica.requests:
                tracked, _ = self._suspects.popitem(last=False)
                replica.submit(tracked, next(self._ids))
                if replica.requests:
                    self._trials[replica] = tracked

    def _choose(self, tracked: TrackedRequest, candidates: list[Replica]) -> Replica:
        if len(candidates) == 1:
            return candidates[0]
        keys = [] if tracked.request.score else page_keys(tracked.request)

        def cost(replica: Replica) -> tuple[int, int]:
            prefixes = self.replicas[replica]
            return len(replica.requests) * _TOKENS_A_REQUEST - prefixes.cached_tokens(keys), len(prefixes)

        replica = min(candidates, key=cost)
        self.replicas[replica].remember(keys)
        return replica


def _is_cleared(tracked: TrackedRequest) -> bool:
    return len(tracked.output_ids) - tracked.tokens_at_failure >= _CLEARING_TOKENS
