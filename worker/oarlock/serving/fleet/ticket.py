"""A request as the driver remembers it, which is enough to continue it on any replica."""

from dataclasses import dataclass, field
from typing import Protocol

from oarlock.core.requests import Output, Request
from oarlock.serving.errors import CallError


class Recipient(Protocol):
    def add(self, index: int, output: Output) -> None: ...

    def fail(self, error: CallError) -> None: ...


@dataclass(slots=True, eq=False)
class TrackedRequest:
    request: Request
    recipient: Recipient
    index: int  # Among the recipient's requests.
    id: int = -1  # A new one each time it is sent to a replica, so that outputs of an earlier run are ignored.
    output_ids: list[int] = field(default_factory=list)
    failures: int = 0  # Replicas lost under it, with too few tokens between them to clear it.
    tokens_at_failure: int = 0
