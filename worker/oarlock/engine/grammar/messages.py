"""What rank 0 and its mask worker send each other. The masks themselves lie in memory that the two share."""

from msgspec import Struct

from oarlock.core.plan import mask_words
from oarlock.core.requests import Constraint

_SPARE_MASKS = 64  # For closed requests whose last mask is still being made.


class Setup(Struct, frozen=True):
    token_limit: int
    eos_ids: tuple[int, ...]
    most_requests: int
    silent_seconds: float = 4.0  # After so long without a heartbeat, the worker is killed.

    @property
    def mask_bytes(self) -> int:
        return 4 * mask_words(self.token_limit)

    @property
    def mask_count(self) -> int:
        return self.most_requests + _SPARE_MASKS

    @property
    def memory_bytes(self) -> int:
        """The masks, and then one byte that the worker changes with each heartbeat."""
        return self.mask_count * self.mask_bytes + 1


class Open(Struct, frozen=True, tag=True):
    """Compile a request's constraint, and make the mask that follows its output so far."""

    id: int
    constraint: Constraint
    output_ids: list[int]
    client: int = 0  # Clients take turns at compiling.


class Advance(Struct, frozen=True, tag=True):
    """Make each request's next mask. Its previous one has been used."""

    tokens: dict[int, int]  # By request.


class Close(Struct, frozen=True, tag=True):
    id: int


class Answer(Struct, frozen=True, array_like=True):
    """To an Open, or to one token of an Advance. They are sent in lists, and an empty first list says "I am ready"."""

    id: int
    mask_index: int
    error: str = ""


ToMaskWorker = Open | Advance | Close
