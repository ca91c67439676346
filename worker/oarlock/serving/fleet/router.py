"""Chooses each request's replica, and another when that one is lost.

Any of a lost replica's requests may have been the cause. One that sees two losses in a row is a suspect, and is tried
alone on an empty replica. A few tokens there clear it; two more losses end it.
"""

import itertools
from collections import OrderedDict

from grpc import StatusCode

from oarlock.serving.errors import CallError
from oarlock.serving.fleet.prefixes import RecentPrefixes, page_keys
from oarlock.serving.fleet.replica import Replica
from oarlock.serving.fleet.ticket import Ticket

_FAILURES_TO_SUSPECT = 2
_FAILURES_TO_END = 4
_CLEARING_TOKENS = 8
_TOKENS_A_REQUEST = 256  # An open request counts against a replica as much as this many prompt tokens that it lacks.


class Router:
    def __init__(self) -> None:
        self.replicas: dict[Replica, RecentPrefixes] = {}  # Those that are up.
        self._waiting: OrderedDict[Ticket, None] = OrderedDict()
        self._suspects: OrderedDict[Ticket, None] = OrderedDict()
        self._trials: dict[Replica, Ticket] = {}
        self._ids = itertools.count()

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._suspects)

    def submit(self, ticket: Ticket) -> None:
        self._waiting[ticket] = None
        self.dispatch()

    def cancel(self, ticket: Ticket) -> None:
        """Does nothing for a request that has ended."""
        self._waiting.pop(ticket, None)
        self._suspects.pop(ticket, None)
        for replica in self.replicas:
            replica.cancel(ticket)

    def add(self, replica: Replica) -> None:
        self.replicas[replica] = RecentPrefixes(replica.ready.kv_tokens)
        self.dispatch()

    def remove(self, replica: Replica) -> None:
        self.replicas.pop(replica, None)
        self._trials.pop(replica, None)
        ended = []
        for ticket in replica.tickets.values():
            ticket.failures = 1 if _is_cleared(ticket) else ticket.failures + 1
            ticket.tokens_at_failure = len(ticket.output_ids)
            if ticket.failures == _FAILURES_TO_END:
                ended.append(ticket)
            else:
                (self._waiting if ticket.failures < _FAILURES_TO_SUSPECT else self._suspects)[ticket] = None
        replica.tickets.clear()
        for ticket in ended:
            message = f"{_FAILURES_TO_END} replicas in a row failed while running this request"
            ticket.recipient.fail(CallError(StatusCode.INTERNAL, message))
        self.dispatch()

    def fail_waiting(self, error: CallError) -> None:
        for ticket in [*self._waiting, *self._suspects]:
            ticket.recipient.fail(error)

    def dispatch(self) -> None:
        """Sends what can be sent. Call it whenever a replica has given outputs."""
        if self._suspects or self._trials:
            self._hold_trials()
        if self._waiting and (candidates := [replica for replica in self.replicas if replica not in self._trials]):
            while self._waiting:
                ticket, _ = self._waiting.popitem(last=False)
                self._choose(ticket, candidates).submit(ticket, next(self._ids))

    def _hold_trials(self) -> None:
        for replica, ticket in list(self._trials.items()):
            if replica.tickets and _is_cleared(ticket):
                replica.cancel(ticket)
                self._waiting[ticket] = None
            if not replica.tickets:
                del self._trials[replica]
        for replica in self.replicas:
            while self._suspects and not replica.tickets:
                ticket, _ = self._suspects.popitem(last=False)
                replica.submit(ticket, next(self._ids))
                if replica.tickets:
                    self._trials[replica] = ticket

    def _choose(self, ticket: Ticket, candidates: list[Replica]) -> Replica:
        if len(candidates) == 1:
            return candidates[0]
        keys = [] if ticket.request.score else page_keys(ticket.request)

        def cost(replica: Replica) -> tuple[int, int]:
            prefixes = self.replicas[replica]
            return len(replica.tickets) * _TOKENS_A_REQUEST - prefixes.cached_tokens(keys), len(prefixes)

        replica = min(candidates, key=cost)
        self.replicas[replica].remember(keys)
        return replica


def _is_cleared(ticket: Ticket) -> bool:
    return len(ticket.output_ids) - ticket.tokens_at_failure >= _CLEARING_TOKENS
