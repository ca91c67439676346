"""How much prefill fits in a step."""

import math

from oarlock.core.plan import StepLimits

# Of a step's tokens, in time. Running streams wait for each step, so they get shorter ones, unless a backlog of
# requests makes the efficiency of full steps matter more.
_SHARE_BESIDE_STREAMS, _SHARE_WITH_BACKLOG, _SHARE_ALONE = 0.75, 1.05, 1.25
_BACKLOG = 4


class PrefillBudget:
    """Counts time in tokens at the start of a context; each `context_per_token` positions attended to cost one more."""

    def __init__(self, limits: StepLimits, context_per_token: float, decodes: int, waiting: int) -> None:
        self._context_per_token = context_per_token
        share = _SHARE_WITH_BACKLOG if waiting >= _BACKLOG else _SHARE_BESIDE_STREAMS
        self._time = limits.tokens * (share if decodes else _SHARE_ALONE)
        self._tokens = limits.tokens - decodes
        self._logits = limits.logits - decodes
        self._least = 1  # The first chunk gets a token whatever it costs, so prefill always moves.

    def fit(self, start: int, scored: bool) -> int:
        """The longest chunk from position `start` that fits. It may be empty."""
        if self._logits < 1:
            return 0
        # The positive root of cost(count) = time.
        rate, time = 1 + start / self._context_per_token, max(self._time, 0)
        count = int(2 * time / (rate + math.sqrt(rate**2 + 2 * time / self._context_per_token)))
        return min(max(count, self._least), self._tokens, self._logits if scored else self._tokens)

    def spend(self, start: int, count: int, logits: int) -> None:
        self._time -= count * (1 + (start + count / 2) / self._context_per_token)
        self._tokens -= count
        self._logits -= logits
        self._least = 0
