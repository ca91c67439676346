"""Tells a hung replica from a slow one, by its ranks' heartbeats."""

from oarlock.core.messages import Heartbeat

_USUAL_STEP_TOKENS = 2048  # A step with a larger budget may take that much longer.
_STALL_PATIENCE = 3  # Connecting to other hosts shows no progress, and may take longer than any silence.


class Hang(Exception):
    """The message says what stood still."""


class Watchdog:
    """It counts the ticks that it is given and reads no clock, so a pause of the driver itself condemns no one."""

    def __init__(self, ranks: int, step_tokens: int) -> None:
        self._step_patience = max(step_tokens / _USUAL_STEP_TOKENS, 1)
        self.heartbeats: dict[int, Heartbeat] = {}  # Each rank's latest.
        self._silent_seconds = [0.0] * ranks
        self._still_seconds = 0.0

    def note_progress(self) -> None:
        self._still_seconds = 0

    def hear(self, heartbeat: Heartbeat) -> None:
        rank = heartbeat.status.rank
        if rank not in self.heartbeats or self.heartbeats[rank].progress != heartbeat.progress:
            self.note_progress()
        self.heartbeats[rank] = heartbeat
        self._silent_seconds[rank] = 0

    def tick(self, seconds: float, limit: float, has_work: bool) -> None:
        self._note_silence(seconds, limit)
        self._still_seconds = self._still_seconds + seconds if has_work else 0
        if self._still_seconds > limit * self._step_patience + seconds:  # A tick later, since silence names the rank.
            raise Hang(f"a step hung: no rank moved for {self._still_seconds:g} s")

    def tick_loading(self, seconds: float, limit: float) -> None:
        self._note_silence(seconds, limit)
        self._still_seconds += seconds
        if self._still_seconds > limit * _STALL_PATIENCE:
            raise Hang(f"loading hung: no rank moved for {limit * _STALL_PATIENCE:g} s")

    def _note_silence(self, seconds: float, limit: float) -> None:
        self._silent_seconds = [silent + seconds for silent in self._silent_seconds]
        if (longest := max(self._silent_seconds)) > limit:
            raise Hang(f"rank {self._silent_seconds.index(longest)} hung: it was silent for {limit:g} s")
