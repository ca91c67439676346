"""Shows a reply as it streams: its answer and calls on stdout, and its reasoning on stderr."""

import re
import sys
from typing import TextIO

from oarlock.client import Completion

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A model's text must not command the terminal.


class Printer:
    def __init__(self, stdout: TextIO, plain: bool = False) -> None:
        """`plain` leaves the answer's control characters in."""
        self._stdout = stdout
        self._plain = plain
        self._thinking = self._answering = False

    def show(self, chunk: Completion) -> None:
        if reasoning := _CONTROL_CHARACTERS.sub("", chunk.reasoning):
            self._thinking = True
            print(
                f"\x1b[2m{reasoning}\x1b[0m" if sys.stderr.isatty() else reasoning, end="", file=sys.stderr, flush=True
            )
        self._answer(chunk.text)
        for call in chunk.tool_calls:
            if call.name:
                self._answer("\n" * self._answering + f"-> {call.name} ")
            self._answer(call.arguments)

    def end(self) -> None:
        self._end_reasoning()
        print(file=self._stdout, flush=True)

    def _answer(self, text: str) -> None:
        if text:
            self._end_reasoning()
            self._answering = True
            print(text if self._plain else _CONTROL_CHARACTERS.sub("", text), end="", file=self._stdout, flush=True)

    def _end_reasoning(self) -> None:
        if self._thinking:
            self._thinking = False
            print("\n", file=sys.stderr, flush=True)
