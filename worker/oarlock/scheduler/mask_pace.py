"""Whether a constrained sequence joins a step before its mask is made."""

_MOST_STRIKES = 3
_FORGIVENESS = 1 / 16  # Of a strike, for each mask that a step waited for and got.


class MaskPace:
    """A step waits briefly for a missing mask, so a sequence that often misses joins only with its mask in hand."""

    def __init__(self) -> None:
        self.ready = True  # The mask for its next token is made.
        self.missed = False  # Its latest segment had no mask in time.
        self._strikes = 0.0
        self._careful_tokens = 0

    @property
    def sits_out(self) -> bool:
        return self._careful_tokens > 0 and not self.ready

    def settle(self) -> bool:
        """Uses the mask up, if it is there."""
        in_time, self.ready = self.ready, False
        if not in_time:
            self._careful_tokens = int(4**self._strikes)  # Counting the one that it missed.
            self._strikes = min(self._strikes + 1, _MOST_STRIKES)
        elif self._careful_tokens:
            self._careful_tokens -= 1
        else:
            self._strikes = max(self._strikes - _FORGIVENESS, 0)
        self.missed = not in_time
        return in_time
