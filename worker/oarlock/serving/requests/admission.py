"""What every call passes on its way in and out, whichever front end it came to: keys, limits, metrics and the log."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from oarlock.api.limits import MAX_ID_CHARACTERS, MAX_OPEN_CALLS
from oarlock.core.settings import Settings
from oarlock.serving.access import Access, Caller, Credentials
from oarlock.serving.errors import CallError, ErrorKind
from oarlock.serving.fleet.fleet import Fleet

log = logging.getLogger(__name__)

_LATEST_DUE_SECONDS = 600.0  # Or calls with deadlines could pass one without for ever.


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0  # Over all choices.
    finishes: list[tuple[str, int]] = field(default_factory=list)  # Each finished choice's reason and length.
    started_at: float | None = None  # When it first had a slot.
    first_token_at: float | None = None
    seconds_between_tokens: float | None = None  # The first choice's mean.


@dataclass(frozen=True, slots=True)
class CallContext:
    """One admitted call: what it was granted, and what it came to. It holds none of its text or tokens."""

    caller: Caller
    capacity: int  # The longest sequence that a replica can hold.
    due: float  # On time.monotonic(), as are Usage's times.
    usage: Usage


Observer = Callable[[str, str, float, Usage], None]  # A call's method, status, start and usage.


class Admission:
    def __init__(self, settings: Settings, access: Access, fleet: Fleet) -> None:
        self.open_calls = 0
        self.observer: Observer | None = None
        self._log_requests = settings.log_requests
        self._access = access
        self._fleet = fleet
        self._max_requests = settings.most_requests
        self._max_of_one_client = self._max_requests - settings.max_queue // 4  # So that none can shut the others out.
        self._requests = 0
        self._requests_of: Counter[int] = Counter()

    @contextmanager
    def admit(
        self, method: str, sender: Credentials | Caller, request_id: str, timeout: float | None
    ) -> Iterator[CallContext]:
        began, usage, status = time.monotonic(), Usage(), "UNKNOWN"
        self.open_calls += 1
        try:
            caller = sender if isinstance(sender, Caller) else self._access.identify(sender)
            if self.open_calls > MAX_OPEN_CALLS:
                raise CallError(ErrorKind.RESOURCE_EXHAUSTED, f"the server has {MAX_OPEN_CALLS} calls open")
            due = began + min(timeout or _LATEST_DUE_SECONDS, _LATEST_DUE_SECONDS)
            yield CallContext(caller, self._fleet.require_open().max_context, due, usage)
            status = "OK"
        except CallError as error:
            status = error.kind.name
            raise
        except asyncio.CancelledError:
            status = ErrorKind.CANCELLED.name
            raise
        finally:
            self.open_calls -= 1
            if self.observer:
                self.observer(method, status, began, usage)
            if (faulty := status == ErrorKind.INTERNAL.name) or self._log_requests:
                _log_call(logging.ERROR if faulty else logging.INFO, method, request_id, status, began, usage)

    @contextmanager
    def reserve(self, call: CallContext, requests: int) -> Iterator[None]:
        """Holds room in the queue, within the server's limit and the client's."""
        client, held = call.caller.client, self._requests_of
        if self._requests + requests > self._max_requests:
            raise _full(f"the server has {self._requests} requests open", requests, self._max_requests)
        if held[client] + requests > self._max_of_one_client:
            raise _full(f"this client has {held[client]} requests open", requests, self._max_of_one_client)
        self._requests += requests
        held[client] += requests
        try:
            yield
        finally:
            self._requests -= requests
            held[client] -= requests
            if not held[client]:
                del held[client]


def _full(state: str, requests: int, limit: int) -> CallError:
    return CallError(ErrorKind.RESOURCE_EXHAUSTED, f"the queue is full: {state}; {requests} more would pass {limit}")


def _log_call(level: int, method: str, request_id: str, status: str, began: float, usage: Usage) -> None:
    """Without the error's message, which may quote the request."""
    fields = {
        "request_id": request_id[:MAX_ID_CHARACTERS] or secrets.token_hex(8),
        "method": method,
        "status": status,
        "seconds": round(time.monotonic() - began, 4),
        "first_token_seconds": usage.first_token_at and round(usage.first_token_at - began, 4),
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }
    log.log(level, "Call ended", extra={"fields": fields})
