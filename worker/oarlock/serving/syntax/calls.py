"""What every syntax of tool calls has."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import astuple, dataclass
from typing import Any

from oarlock.serving.syntax.cursor import SPACE, Cursor, Reads
from oarlock.serving.syntax.lark import GAP, Lark
from oarlock.serving.syntax.reply import Reply, Tools


@dataclass(frozen=True, kw_only=True)
class CallSyntax(ABC):
    """A *group* of calls lies between `open` and `close`. Any marker may be empty."""

    name: str
    clues: tuple[str, ...] = ()  # A template that has them all writes this syntax.
    open: str = ""
    close: str = ""
    call_open: str = ""
    call_close: str = ""
    separator: str | None = None  # Between a group's calls. With None, the model writes a group for each.
    ends: tuple[str, ...] = ()  # Tokens after which the model waits for results. Not all checkpoints list them.

    @property
    def triggers(self) -> tuple[str, ...]:
        """Models sometimes leave the group's marker out."""
        return self.open, self.call_open

    @property
    def first_triggers(self) -> tuple[str, ...]:
        """More, which count only at the start of the answer."""
        return ()

    @property
    def strings(self) -> str:
        """Text that has every marker in it."""
        return " ".join(value for value in (*astuple(self), *self.ends) if isinstance(value, str))

    def new_id(self, name: str, number: int) -> str:
        """`number` counts the calls before this one in the conversation."""
        return new_call_id(name, number)

    def read(self, cursor: Cursor, reply: Reply) -> Reads[None]:
        """Reads a group, from its trigger. What turns out not to be a call is text."""
        cursor.record()
        yield from cursor.take(self.open)
        yield from self.read_calls(cursor, reply)
        rest = cursor.recorded()
        if not cursor.cut_here:
            reply.say(rest)

    def read_calls(self, cursor: Cursor, reply: Reply, gaps: str = SPACE) -> Reads[None]:
        """Leaves on the cursor's record whatever it has read that was not a call."""
        yield from cursor.skip(gaps)
        while (yield from self.read_call(cursor, reply)):
            yield from cursor.skip(gaps)
            closed = yield from cursor.take(self.close)
            cursor.record()
            if closed:
                break

    @abstractmethod
    def read_call(self, cursor: Cursor, reply: Reply) -> Reads[bool]:
        """Returns whether there was one."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, schema: Any) -> str:
        """What follows `call_open`."""

    def rule(self, lark: Lark, tools: Tools, parallel: bool, after_text: bool = False) -> str:
        """One call or more."""
        rest = lark.either(self.call_rule(lark, name, schema) for name, schema in tools.items())
        call, close = f"{lark.marker(self.call_open)} {rest}", lark.marker(self.close)
        first = self.open or self.call_open
        opening = lark.text_then(first, self.free_text(lark, but=first)) if after_text else lark.marker(first)
        inside = f"{GAP} {call}" if self.open else rest
        if parallel and self.separator is not None:
            inside += f" ({GAP} {lark.spaced(lark.marker(self.separator), call)})*"
        group = lark.rule(lark.spaced(inside, close))
        more = f" ({GAP} {lark.marker(first)} {group})*" if parallel and self.separator is None else ""
        return f"{opening} {group}{more} {GAP}"

    def free_text(self, lark: Lark, but: str = "") -> str:
        """Text in which no call begins."""
        return lark.text_without(trigger for trigger in self.triggers if trigger != but)


def new_call_id(name: str, number: int) -> str:
    return "call_" + secrets.token_hex(12)


def is_name(text: str) -> bool:
    return bool(text) and not any(character in '<>{}"' or character.isspace() for character in text)
