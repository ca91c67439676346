"""One admitted call: what it was granted, and what it came to. It holds none of its text or tokens."""

from dataclasses import dataclass

from oarlock.serving.access import Caller


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0  # Over all choices.
    first_token_at: float | None = None
    seconds_between_tokens: float | None = None  # The first choice's mean.


@dataclass(frozen=True, slots=True)
class CallContext:
    caller: Caller
    capacity: int  # The longest sequence that a replica can hold.
    adapter: int | None
    due: float  # On time.monotonic(), as are Usage's times.
    usage: Usage
