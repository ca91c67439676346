"""Bounds the memory that request bodies take, while they arrive and while their calls are open."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from oarlock.api.limits import MAX_HELD_BYTES, MAX_OPEN_CALLS, MAX_UPLOADS, UNCOUNTED_BODY_BYTES
from oarlock.serving.access import Caller
from oarlock.serving.errors import CallError, ErrorKind


class Uploads:
    def __init__(self) -> None:
        self._turns: dict[int, asyncio.Semaphore] = {}  # This and the next two are by client.
        self._uploads: Counter[int] = Counter()  # With those that wait for a turn.
        self._held: Counter[int] = Counter()
        self._all_held = 0

    @asynccontextmanager
    async def turn(self, caller: Caller) -> AsyncIterator[None]:
        """Read a body of unknown size within it. Flow control holds back the client's other bodies."""
        client = caller.client
        if self._uploads[client] >= MAX_OPEN_CALLS:
            raise CallError(ErrorKind.RESOURCE_EXHAUSTED, f"this client has {MAX_OPEN_CALLS} requests yet to be read")
        if client not in self._turns:
            self._turns[client] = asyncio.Semaphore(MAX_UPLOADS)
        self._uploads[client] += 1
        try:
            async with self._turns[client]:
                yield
        finally:
            self._uploads[client] -= 1
            if not self._uploads[client]:
                del self._uploads[client], self._turns[client]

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
