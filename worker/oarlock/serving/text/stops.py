from collections.abc import Sequence


class StopFilter:
    """Passes text on up to the first stop string to be completed, holding back what may become one."""

    def __init__(self, stops: Sequence[str], include: bool = False) -> None:
        """`include` passes the stop string on too."""
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._include = include
        self.dormant = False
        self.held = ""
        self.stopped = ""  # The string that matched.

    def feed(self, piece: str) -> str:
        if not self._stops or self.dormant:
            return piece
        text = self.held + piece
        if self._initials.isdisjoint(text):
            return text
        # By where a match ends, so that the result does not depend on how the text was cut into pieces.
        if matches := [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start, self.stopped = min(matches)
            self.held = ""
            return text[: end if self._include else start]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    self.held = tail
                    return text[:start]
        self.held = ""
        return text

    def release(self) -> str:
        """What was held, now that nothing will follow it."""
        held, self.held = self.held, ""
        return held
