"""Tells a hung replica from a slow one, by its ranks' heartbeats."""

from oarlock.core.messages import Heartbeat

_USUAL_STEP_TOKENS = 2048  # A step with a larger budget may take that much longer.


class Hang(Exception):
    """The message says what stood still."""


class Watchdog:
    """It counts the ticks that it is given and reads no clock, so a pause of the driver itself condemns no one."""

    def __init__(self, ranks: int, step_tokens: int) -> None:
        self._step_patience = max(step_tokens / _USUAL_STEP_TOKENS, 1)
        self.heartbeats: dict[int, Heartbeat] = {}  # Each rank's latest.
        self._silent_seconds = [0.0] * ranks
        self._still_seconds = 0.0

    def hear(self, heartbeat: Heartbeat) -> None:
        rank = heartbeat.status.rank
        if rank not in self.heartbeats or self.heartbeats[rank].progress != heartbeat.progress:
            self._still_seconds = 0
        self.heartbeats[rank] = heartbeat
        self._silent_seconds[rank] = 0

    def tick(self, seconds: float, limit: float, has_work: bool) -> None:
        self._silent_seconds = [silent + seconds for silent in self._silent_seconds]
        self._still_seconds = self._still_seconds + seconds if has_work else 0
        if (longest := max(self._silent_seconds)) > limit:
            raise Hang(f"rank {self._silent_seconds.index(longest)} hung: it was silent for {limit:g} s")
        if self._still_seconds > limit * self._step_patience + seconds:  # A tick later, since silence names the rank.
            raise Hang(f"a step hung: no rank moved for {self._still_seconds:g} s")
