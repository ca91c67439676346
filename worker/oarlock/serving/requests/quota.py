"""How many requests may be open: in all, and from one client."""

from collections import Counter

from grpc import StatusCode

from oarlock.core.settings import Settings
from oarlock.serving.errors import CallError


class Quota:
    def __init__(self, settings: Settings) -> None:
        self._most = settings.most_requests
        self._most_of_one = self._most - settings.max_queue // 4  # So that no client can shut the others out.
        self._held: Counter[int] = Counter()
        self._total = 0

    def take(self, client: int, requests: int) -> None:
        if self._total + requests > self._most:
            raise _full(f"the server has {self._total} requests open", requests, self._most)
        if self._held[client] + requests > self._most_of_one:
            raise _full(f"this client has {self._held[client]} requests open", requests, self._most_of_one)
        self._total += requests
        self._held[client] += requests

    def give_back(self, client: int, requests: int) -> None:
        self._total -= requests
        self._held[client] -= requests
        if not self._held[client]:
            del self._held[client]


def _full(state: str, requests: int, limit: int) -> CallError:
    return CallError(StatusCode.RESOURCE_EXHAUSTED, f"the queue is full: {state}; {requests} more would pass {limit}")
