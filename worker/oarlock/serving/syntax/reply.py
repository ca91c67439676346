"""Where a parser puts what it finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oarlock.serving.syntax.cursor import SPACE
from oarlock.serving.syntax.markers import Markers
from oarlock.serving.text.stops import StopFilter
from oarlock.serving.types import ToolCallDelta

Tools = Mapping[str, Any]  # The schema of each one's arguments, by its name.


class _Trimmer:
    """Holds white space back until more text follows it."""

    def __init__(self) -> None:
        self.held: list[str] = []
        self.begun = False

    def feed(self, text: str) -> str:
        if not (kept := text.rstrip(SPACE)):
            self.held.append(text)
            return ""
        ready, self.held, self.begun = "".join(self.held) + kept, [text[len(kept) :]], True
        return ready


class Reply:
    """Stop strings apply to the answer's text alone."""

    def __init__(
        self,
        markers: Markers,
        stops: StopFilter,
        tools: Tools,
        new_id: Callable[[str, int], str],
        parallel: bool = True,
        skip_special_tokens: bool = True,
    ) -> None:
        """`new_id` takes a call's name and index."""
        self.tools = tools
        self.calls = 0
        self.thinking = False
        self.complete = False  # Whatever follows is dropped.
        self._spellings = markers.spellings
        self._shown_spellings = markers.visible_spellings if skip_special_tokens else markers.spellings
        self._stops = stops
        self._new_id = new_id
        self._parallel = parallel
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._calls: list[tuple[ToolCallDelta, list[str]]] = []
        self._reasoning_space, self._text_space = _Trimmer(), _Trimmer()

    def reason(self, text: str) -> None:
        if not self.complete:
            begun, text = self._reasoning_space.begun, self._reasoning_space.feed(self._shown(text))
            self._reasoning.append(text if begun else text.lstrip(SPACE))

    def say(self, text: str) -> None:
        text = self._shown(text)
        if self.tools:  # The space around a call is not part of the answer.
            first, text = not self._text_space.begun, self._text_space.feed(text)
            text = text.lstrip(SPACE) if first and self.calls else text
        self._answer(text)

    def begin_call(self, name: str) -> None:
        if self.complete or (self.calls and not self._parallel):
            self.complete = True
            return
        self._text.append(self._stops.release())
        name = self.spell(name)
        self._calls.append((ToolCallDelta(self.calls, self._new_id(name, self.calls), name, ""), []))
        self.calls += 1

    def add_arguments(self, text: str) -> None:
        if text and not self.complete:
            if not self._calls:
                self._calls.append((ToolCallDelta(self.calls - 1, "", "", ""), []))
            self._calls[-1][1].append(self.spell(text))

    def spell(self, text: str) -> str:
        """Puts each marker token's text in place of its symbol."""
        return text if text.isascii() else text.translate(self._spellings)

    def finish(self) -> None:
        if not self.calls:
            self._answer("".join(self._text_space.held))
        self._text.append(self._stops.release())

    def take(self) -> tuple[str, str, Sequence[ToolCallDelta]]:
        """The reasoning, text and calls that are new."""
        for delta, arguments in self._calls:
            delta.arguments = "".join(arguments)
        taken = "".join(self._reasoning), "".join(self._text), [delta for delta, _ in self._calls]
        self._reasoning, self._text, self._calls = [], [], []
        return taken

    def _shown(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._shown_spellings)

    def _answer(self, text: str) -> None:
        if text and not self.complete:
            self._text.append(self._stops.feed(text))
            self.complete = bool(self._stops.stopped)
