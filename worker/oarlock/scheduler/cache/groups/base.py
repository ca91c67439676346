"""What the cache manager asks of each kind of cache."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from oarlock.core.plan import StepPlan
from oarlock.scheduler.cache.pages import PagePool
from oarlock.scheduler.cache.prefixes import PrefixCache
from oarlock.scheduler.sequence import Sequence


class Hit(NamedTuple):
    """A prefix that one group can resume from."""

    tokens: int  # A multiple of PAGE_TOKENS.
    pages: list[int]  # The cached ones that it needs for that.


NO_HIT = Hit(0, [])


class CacheGroup(ABC):
    """The blocks that keep the same part of a sequence's past. It records which pages each sequence holds for them."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.prefixes = PrefixCache(pool)

    @abstractmethod
    def match(self, digests: list[bytes]) -> Hit:
        """The longest of these prefixes from which it can resume. It changes nothing."""

    @abstractmethod
    def demand(self, sequence: Sequence, end: int, hit: Hit) -> int:
        """How many pages `reserve` would take from the pool."""

    @abstractmethod
    def reserve(self, sequence: Sequence, end: int, hit: Hit, plan: StepPlan) -> int:
        """Makes room for the positions before `end`, and returns up to where the sequence now has room.

        A sequence's first call has its hit, whose pages are already held for it, and the end of its whole prefill.
        That call alone may stop short, with room for one step's tokens: each later chunk then asks again.
        """

    @abstractmethod
    def advance(self, sequence: Sequence, computed: int, digests: list[bytes]) -> None:
        """Committed steps have computed so many positions. `digests` are of the prefixes that it may publish."""

    @abstractmethod
    def release(self, sequence: Sequence) -> None:
        """Gives back all that the sequence holds."""
