"""Carries an OpenAI call's identity past the gateway, which hands a worker nothing of it but a request id."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from msgspec import structs

from oarlock.api import generation_pb2 as pb
from oarlock.frontends.grpc.messages import given_fields
from oarlock.serving.access import Caller
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.types import CONSTRAINT_KINDS, GenerateRequest


@dataclass(frozen=True, slots=True)
class Pass:
    caller: Caller | None = None
    extras: pb.GenerateRequest = field(default_factory=pb.GenerateRequest)  # What the gateway would drop.
    ended: asyncio.Future[None] | None = None  # Done when the caller has its answer, or has left.

    def add_extras(self, request: GenerateRequest) -> GenerateRequest:
        extras = given_fields(self.extras)
        if request.constraint_kinds and extras.keys() & CONSTRAINT_KINDS:
            raise InvalidArgument("structured_outputs cannot be used with response_format or a forced tool_choice")
        if "logit_bias" in extras:
            extras["logit_bias"] = {**request.logit_bias, **extras["logit_bias"]}
        return structs.replace(request, **extras)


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
