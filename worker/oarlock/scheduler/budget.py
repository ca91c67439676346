"""How much prefill fits in a step."""

import math

from oarlock.core.plan import StepLimits
from oarlock.scheduler.sequence import Sequence

# Of a step's tokens, in time. Running streams wait for each step, so they get shorter ones, unless a backlog of
# requests makes the efficiency of full steps matter more. Alone, a deep chunk keeps enough tokens to fill the GPU.
_SHARE_BESIDE_STREAMS, _SHARE_WITH_BACKLOG, _SHARE_ALONE = 0.75, 1.05, 2.0
_SHARE_OF_LONG = 1.2
_BACKLOG = 4
_TILE_TOKENS = 128  # Matmuls and attention take tokens so many at a time.


class PrefillBudget:
    """Counts time in tokens at the start of a context; each `context_per_token` positions attended to cost one more."""

    def __init__(self, limits: StepLimits, context_per_token: float, decodes: int, waiting: int) -> None:
        self._limits = limits
        self._context_per_token = context_per_token
        self.backlog = waiting >= _BACKLOG
        share = _SHARE_WITH_BACKLOG if self.backlog else _SHARE_BESIDE_STREAMS
        self.whole = limits.tokens * (share if decodes else _SHARE_ALONE)
        self.spent = 0.0
        self._tokens = limits.tokens - decodes
        self._logits = limits.logits - decodes

    @property
    def long(self) -> bool:
        """A newcomer should not have to wait for two such steps."""
        return self.spent > _SHARE_OF_LONG * self._limits.tokens

    def cost(self, start: int, end: int) -> float:
        return (end - start) * (1 + (start + end) / 2 / self._context_per_token)

    def remaining_cost(self, sequence: Sequence) -> float:
        return self.cost(sequence.planned, sequence.prefill_end)

    def finishes(self, sequence: Sequence) -> bool:
        return sequence.planned + self.fit(sequence.planned, sequence.request.score) >= sequence.prefill_end

    def fit(self, start: int, scored: bool) -> int:
        """The longest chunk from position `start` that fits. It may be empty."""
        if self._logits < 1:
            return 0
        # The positive root of cost(count) = time.
        rate, time = 1 + start / self._context_per_token, max(self.whole - self.spent, 0)
        count = int(2 * time / (rate + math.sqrt(rate**2 + 2 * time / self._context_per_token)))
        # The first chunk gets a token whatever it costs, so prefill always moves.
        return min(max(count, int(not self.spent)), self._tokens, self._logits if scored else self._tokens)

    def even(self, count: int) -> int:
        """Shortens a chunk that leaves its prompt unfinished, so that the step's tokens fill whole tiles."""
        evened = count - (self._limits.tokens - self._tokens + count) % _TILE_TOKENS
        return evened if evened >= _TILE_TOKENS else count

    def spend(self, start: int, count: int, logits: int) -> None:
        self.spent += self.cost(start, start + count)
        self._tokens -= count
        self._logits -= logits
