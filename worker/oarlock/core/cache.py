"""What a block keeps between steps on one rank, in terms that the pool can be laid out from."""

from msgspec import Struct


class KvSpec(Struct, frozen=True):
    """A key and a value for each position and head. A latent is one head."""

    heads: int
    dims: tuple[int, int]  # Of a key and of a value.
    itemsize: int
    window: int | None = None  # Only so many of the latest positions are read.

    @property
    def token_bytes(self) -> int:
        return self.heads * sum(self.dims) * self.itemsize


class StatePart(Struct, frozen=True):
    """Equal *pieces*, such as one for each head. Each is contiguous, but they lie anywhere in the pool."""

    count: int
    nbytes: int  # Of one.
    snapshot: bool  # It is of the checkpoint, from which a sequence can resume. The rest is the ring.


class StateSpec(Struct, frozen=True):
    """A recurrent state, whose size does not depend on the context."""

    parts: tuple[StatePart, ...]


CacheSpec = KvSpec | StateSpec
PAGE_TOKENS = 16


def checkpoint_of(length: int) -> int:
    """Where a recurrent checkpoint stands once so many positions are final. The last can still be taken back."""
    return (length - 1) // PAGE_TOKENS * PAGE_TOKENS
