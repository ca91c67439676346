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
    def admission_pages(self, sequence: Sequence, hit: Hit, others: int) -> int:
        """The most that a prefill from the hit will take, and room for `others` running sequences to grow a little."""

    @abstractmethod
    def admit(self, sequence: Sequence, hit: Hit, plan: StepPlan) -> None:
        """Starts a sequence from its hit, whose pages are already held for it."""

    @abstractmethod
    def demand(self, sequence: Sequence, end: int) -> int:
        """How many pages `reserve` would take from the pool."""

    @abstractmethod
    def reserve(self, sequence: Sequence, end: int, plan: StepPlan) -> int:
        """Makes room for the positions before `end`, or for one step's, and returns up to where there is now room."""

    @abstractmethod
    def publish(self, sequence: Sequence, first: int, digests: list[bytes]) -> None:
        """The plans so far compute the pages that have these digests, from the sequence's page `first` on."""

    @abstractmethod
    def release(self, sequence: Sequence, digests: list[bytes]) -> None:
        """Gives back all that the sequence holds, having published what it can of these prefixes."""
