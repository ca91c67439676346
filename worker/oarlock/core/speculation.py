"""What the runner tells the scheduler, so that it can choose when to draft without knowing any proposer by name."""

from msgspec import Struct


class ProposerProfile(Struct, frozen=True):
    """A source of draft tokens."""

    name: str
    max_depth: int
    acceptance: float | None  # Before any evidence. None where it depends on how much of the latest text has recurred.
    alternates: bool = False  # It offers an alternate beside each draft token.
    stops_early: bool = False  # It heeds a verify step's confidence_floor.
    one_pass: bool = False  # It makes all its draft tokens at once, and `seconds` are for that.
    attention_share: float = 1  # Of a decode step's attention, for each draft token.
    seconds: dict[int, float] = {}  # For one draft token each, by segments. Empty if it runs no model.


LOOKUP = ProposerProfile("lookup", max_depth=15, acceptance=None)
DRAFT = ProposerProfile("draft", max_depth=7, acceptance=0.8, alternates=True, stops_early=True)
HEAD = ProposerProfile("head", max_depth=7, acceptance=0.7, stops_early=True)
BLOCK_HEAD = ProposerProfile("head", max_depth=15, acceptance=0.7, one_pass=True)


class Costs(Struct, frozen=True):
    """Seconds, as measured at start-up, without attention."""

    decode: dict[int, float]  # By segments.
    verify: dict[int, float]  # By tokens.
    position: float  # To attend to one.
    proposers: tuple[ProposerProfile, ...]  # The most general one last.


def seconds_for(by_size: dict[int, float], count: int) -> float:
    """Of the smallest size that holds `count`."""
    return by_size[min(size for size in by_size if size >= count)]
