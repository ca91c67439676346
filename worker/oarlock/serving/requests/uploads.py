"""Bounds the memory that request bodies take, while they arrive and while their calls are open."""

import asyncio
import ctypes
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from oarlock.api.limits import MAX_HELD_BYTES, MAX_OPEN_CALLS, MAX_UPLOADS, UNCOUNTED_BODY_BYTES
from oarlock.serving.access import Caller
from oarlock.serving.errors import CallError, ErrorKind

_BYTES_A_SECOND = 64 << 20  # Of one client's large bodies.
_MOST_TURNS = 32
_TRIM_SECONDS = 1.0
_LIBC = ctypes.CDLL(None)


class Sender:
    """One client, while it has bodies to send."""

    def __init__(self, at_once: int) -> None:
        self.uploads = 0  # With those that wait for a turn.
        self._turns = asyncio.Semaphore(at_once)
        self._least = self._allowed = self._issued = at_once
        self._resting = asyncio.Lock()

    async def __aenter__(self) -> None:
        await self._turns.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._issued -= 1
        while self._issued < self._allowed:
            self._issued += 1
            self._turns.release()

    def adapt(self, body_bytes: int) -> None:
        """Small bodies earn more turns. A read takes a pass of the loop, so a burst would otherwise trickle in."""
        small = body_bytes <= UNCOUNTED_BODY_BYTES
        self._allowed = min(self._allowed + 1, _MOST_TURNS) if small else self._least

    async def pace(self, body_bytes: int) -> None:
        """Spreads large bodies out, since the loop stands still while each is copied and parsed."""
        if body_bytes > UNCOUNTED_BODY_BYTES:
            async with self._resting:
                await asyncio.sleep((body_bytes - UNCOUNTED_BODY_BYTES) / _BYTES_A_SECOND)


class Uploads:
    def __init__(self) -> None:
        self._senders: dict[int, Sender] = {}  # By client, as is the next.
        self._held: Counter[int] = Counter()
        self._all_held = 0
        self._trim: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def turn(self, caller: Caller, at_once: int = MAX_UPLOADS) -> AsyncIterator[Sender]:
        """Read a body of unknown size within it. Flow control holds back the client's other bodies."""
        sender = self._senders.setdefault(caller.client, Sender(at_once))
        if sender.uploads >= MAX_OPEN_CALLS:
            raise CallError(ErrorKind.RESOURCE_EXHAUSTED, f"this client has {MAX_OPEN_CALLS} requests yet to be read")
        sender.uploads += 1
        try:
            async with sender:
                yield sender
        finally:
            sender.uploads -= 1
            if not sender.uploads:
                del self._senders[caller.client]

    @contextmanager
    def hold(self, caller: Caller, body_bytes: int) -> Iterator[None]:
        """For as long as the body's call is open."""
        client, size = caller.client, max(body_bytes - UNCOUNTED_BODY_BYTES, 0)
        limits = (
            ("the server", self._all_held, MAX_HELD_BYTES),
            ("this client", self._held[client], MAX_HELD_BYTES // 4),
        )
        for holder, held, limit in limits:
            if held + size > limit:
                message = f"{holder} has {held >> 20} MiB of large requests open; the limit is {limit >> 20}"
                raise CallError(ErrorKind.RESOURCE_EXHAUSTED, message)
        self._all_held += size
        self._held[client] += size
        try:
            yield
        finally:
            self._all_held -= size
            self._held[client] -= size
            if not self._held[client]:
                del self._held[client]
            if size:
                self.trim_soon()

    def trim_soon(self) -> None:
        """Gives the memory of large bodies back to the system once they stop coming. malloc would keep it."""
        if self._trim:
            self._trim.cancel()
        loop = asyncio.get_running_loop()
        self._trim = loop.call_later(_TRIM_SECONDS, loop.run_in_executor, None, _LIBC.malloc_trim, 0)
