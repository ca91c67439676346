"""What a block keeps between steps, in terms that the scheduler can plan with."""

from typing import Literal

from msgspec import Struct

CacheKind = Literal["full", "window"]


class CacheSpec(Struct, frozen=True):
    """One block's cache on one rank.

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
