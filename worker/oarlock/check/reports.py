"""What a checking rank tells the command."""

from typing import NamedTuple


class Stage(NamedTuple):
    """Sent as it begins, so that a hang or a crash can be named."""

    doing: str
    advice: str


class Finding(NamedTuple):
    text: str
    advice: str | None = None  # What to try. Only a fault has it.


class Done(NamedTuple):
    error: str | None = None


Report = Stage | Finding | Done
