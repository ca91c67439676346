"""Carries an OpenAI call's identity past the gateway, which hands a worker nothing of it but a request id."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from oarlock.api import generation_pb2 as pb
from oarlock.serving.access import Caller


@dataclass(frozen=True, slots=True)
class Pass:
    caller: Caller | None = None
    extras: pb.GenerateRequest = field(default_factory=pb.GenerateRequest)  # What the gateway would drop.
    ended: asyncio.Future[None] | None = None  # Done when the caller has its answer, or has left.


class Passes:
    def __init__(self) -> None:
        self._open: dict[str, Pass] = {}

    @contextmanager
    def issue(self, held: Pass) -> Iterator[str]:
        """Yields a request id that cannot be guessed, and is good until the block ends."""
        request_id = secrets.token_hex(16)
        ended = asyncio.get_running_loop().create_future()
        self._open[request_id] = replace(held, ended=ended)
        try:
            yield request_id
        finally:
            del self._open[request_id]
            ended.set_result(None)

    def find(self, request_id: str) -> Pass | None:
        return self._open.get(request_id.partition("-")[0])  # The gateway adds a suffix for each of several prompts.
