"""Lets a parser read a reply as if it were all there. Parsers are generators, which yield when they need more text."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from oarlock.serving.syntax.markers import Markers, Needles

_Result = TypeVar("_Result")

Reads = Generator[None, None, _Result]
Write = Callable[[str], object]

SPACE = " \t\r\n"


class Cursor:
    """It keeps only text that may begin a marker, so each character is looked at a bounded number of times."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.ended = False
        self.cut = False  # A limit ended the reply, and not the model.
        self.text = ""
        self._at = 0
        self._recorded: list[str] | None = None
        self._recorded_from = 0

    @property
    def cut_here(self) -> bool:
        return self.cut and self._at == len(self.text)

    def feed(self, piece: str) -> None:
        if self._recorded is not None:
            self._recorded.append(self.text[self._recorded_from : self._at])
        self.text, self._at, self._recorded_from = self.text[self._at :] + piece, 0, 0

    def unread(self, text: str) -> None:
        self.text, self._at = text + self.text[self._at :], 0

    def record(self) -> None:
        self._recorded, self._recorded_from = [], self._at

    def recorded(self) -> str:
        """What has been read since `record`, which this ends."""
        pieces, self._recorded = self._recorded or [], None
        return "".join(pieces) + self.text[self._recorded_from : self._at]

    def until(self, markers: tuple[str, ...], write: Write) -> Reads[str]:
        """Writes the text before the first of the markers, and returns it still unread. At the end, returns ""."""
        needles = self.markers.needles(markers)
        while True:
            text, start = self.text, self._at
            match = self._pattern(needles).search(text, start)
            self._at = match.start() if match else len(text)
            if self._at > start:
                write(text[start : self._at])
            if match and not match.lastgroup:
                return needles.marker_of[match[0]]
            if self.ended:
                self._at = len(text)
                return ""
            yield

    def through(self, markers: tuple[str, ...], write: Write) -> Reads[str]:
        """As `until`, and reads the marker too."""
        found = yield from self.until(markers, write)
        return (yield from self.take(found))

    def peek(self, *markers: str) -> Reads[str]:
        """Which of the markers comes next, if any."""
        needles = self.markers.needles(markers)
        while needles.marker_of:
            match = self._pattern(needles).match(self.text, self._at)
            if match and not match.lastgroup:
                return needles.marker_of[match[0]]
            if self.ended or (self._at < len(self.text) and not match):
                self._at = match.end() if match else self._at
                break
            yield
        return ""

    def take(self, *markers: str) -> Reads[str]:
        """As `peek`, and reads it."""
        if found := (yield from self.peek(*markers)):
            [symbolic] = self.markers.needles((found,)).marker_of
            self._at += len(symbolic)
        return found

    def skip(self, characters: str = SPACE) -> Reads[str]:
        """Reads and returns a run of them."""
        skipped = []
        while True:
            text, start = self.text, self._at
            while self._at < len(text) and text[self._at] in characters:
                self._at += 1
            skipped.append(text[start : self._at])
            if self._at < len(text) or self.ended:
                return "".join(skipped)
            yield

    def _pattern(self, needles: Needles) -> re.Pattern[str]:
        """At the end, half a marker is text. Within a call that a limit has cut, it is dropped."""
        in_cut_call = self.cut and self._recorded is not None
        return needles.whole if self.ended and not in_cut_call else needles.whole_or_begun


def discard(text: str) -> None:
    pass
