"""Writes a grammar in llguidance's Lark. Methods return expressions, to be joined into rules."""

import json
from collections.abc import Iterable
from itertools import count
from typing import Any

from oarlock.api.limits import MAX_GRAMMAR_CHARACTERS
from oarlock.core.requests import Constraint
from oarlock.core.schema import escape_regex
from oarlock.serving.syntax.markers import Markers

ANY_TEXT = "/(?s:.*)/"  # No regex matches a marker's token, or any special one.
GAP = r"/[ \n]{1,2}/?"  # Versions of one model differ in the line breaks between markers.


class Lark:
    """Raises ValueError for what cannot be enforced."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._parts: dict[Constraint, str] = {}
        self._numbers = count()
        self._characters = 0

    def constraint(self, start: str, field: str) -> Constraint:
        return Constraint("grammar", "\n".join([f"start: {start}", *self._rules]), tuple(self._parts), field)

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            self._names[body, options] = name = self.new_name()
            self.define(name + options, body)
        return self._names[body, options]

    def new_name(self) -> str:
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._spend(body)
        self._rules.append(f"{name}: {body}")

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            self._names[body, "terminal"] = name = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "terminal"]

    def either(self, options: Iterable[str]) -> str:
        if not (body := " | ".join(option or '""' for option in options)):
            raise ValueError("no text can match it")
        return self.rule(body)

    def part(self, constraint: Constraint) -> str:
        """A constraint that the mask worker reads."""
        if constraint not in self._parts:
            self._spend(constraint.text)
            self._parts[constraint] = f"@part_{len(self._parts)}"
        return self._parts[constraint]

    def json(self, schema: Any) -> str:
        return self.part(Constraint("json_schema", json.dumps(schema, ensure_ascii=False)))

    def marker(self, text: str) -> str:
        return " ".join(map(_piece, self.markers.split(text)))

    def spaced(self, *expressions: str) -> str:
        return f" {GAP} ".join(filter(None, expressions))

    def text_without(self, markers: Iterable[str], body: str = ANY_TEXT) -> str:
        spelt = [escape_regex(marker) for marker in markers if self.markers.split(marker) == [marker]]
        return self.terminal(f"({body}) & ~/(?s:.*)({'|'.join(spelt)})(?s:.*)/") if spelt else self.terminal(body)

    def text_then(self, marker: str, body: str = ANY_TEXT) -> str:
        """Text that matches the terminal `body`, and then the marker, which must end the same lexeme if it is text."""
        first, *rest = pieces = self.markers.split(marker)
        if isinstance(first, int):
            return " ".join([self.terminal(body), *map(_piece, pieces)])
        text = self.terminal(f"({body}) {literal(first)}")
        return " ".join([text, *map(_piece, rest)]) if rest else self.rule(text, "[lazy]")

    def _spend(self, text: str) -> None:
        self._characters += len(text)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"its grammar would pass the limit of {MAX_GRAMMAR_CHARACTERS} characters")


def literal(text: str) -> str:
    """Text that stays text, whatever it spells."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def _piece(piece: str | int) -> str:
    return f"<[{piece}]>" if isinstance(piece, int) else literal(piece)
