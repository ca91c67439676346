"""What a block keeps between steps, in terms that the scheduler can plan with."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

CacheKind = Literal["full", "window"]


class CacheSpec(Struct, frozen=True):
    """One block's cache on one rank, or the sum over the blocks of a cache group.

    The kind says how long an entry is needed, not what it holds: a latent is a "full" cache of fewer bytes.
    """

    kind: CacheKind
    token_bytes: int
    window: int | None = None  # How many of the latest tokens a "window" cache reads.

    def __post_init__(self) -> None:
        if (self.kind == "window") != (self.window is not None):
            raise ValueError(f"window={self.window} does not suit kind={self.kind!r}")


def attention_cache(token_bytes: int, window: int | None = None) -> CacheSpec:
    return CacheSpec("full" if window is None else "window", token_bytes, window)


def group_specs(blocks: Iterable[CacheSpec]) -> list[CacheSpec]:
    """Sums the blocks that keep the same tokens, and so can share a page table."""
    token_bytes: dict[tuple[CacheKind, int | None], int] = {}
    for block in blocks:
        key = block.kind, block.window
        token_bytes[key] = token_bytes.get(key, 0) + block.token_bytes
    return [CacheSpec(kind, size, window) for (kind, window), size in token_bytes.items()]
