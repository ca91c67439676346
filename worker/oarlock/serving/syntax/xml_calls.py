"""Syntaxes that put each argument between tags. Strings are bare there, so the tool's schema tells "1" from 1."""

import ast
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from oarlock.serving.syntax.arguments import ArgumentsGrammar, argument_types, type_of
from oarlock.serving.syntax.calls import CallSyntax, is_name
from oarlock.serving.syntax.cursor import Cursor, Reads, Write
from oarlock.serving.syntax.lark import GAP, Lark, literal
from oarlock.serving.syntax.reply import Reply

_STRING_FLAG = '" string="'
_LONGEST_PYTHON_VALUE = 1 << 16


@dataclass(frozen=True, kw_only=True)
class XmlCalls(CallSyntax):
    name_close: str = ""
    key_open: str
    key_close: str
    value_open: str = ""
    value_close: str
    padding: str = ""  # Once on each side of a value.
    flags_strings: bool = False  # A key is followed by whether its value is a string.

    def read_call(self, cursor: Cursor, reply: Reply) -> Reads[bool]:
        if not (yield from cursor.take(self.call_open)):
            return False
        header: list[str] = []
        yield from cursor.skip()
        yield from cursor.until((self.name_close, "\n", self.key_open, self.call_close), header.append)
        yield from cursor.take(self.name_close)
        yield from cursor.skip()
        name = "".join(header).strip()
        if not (is_name(name) and (yield from cursor.peek(self.key_open, self.call_close, self.close))):
            return False
        reply.begin_call(name)
        before = "{"
        while (yield from cursor.take(self.key_open)):
            yield from self._read_argument(cursor, reply, reply.tools.get(name, {}), before)
            before = ", "
        if (yield from cursor.take(self.call_close)) or (yield from cursor.peek(self.close)):
            reply.add_arguments("{}" if before == "{" else "}")
        return True

    def _read_argument(self, cursor: Cursor, reply: Reply, schema: Any, before: str) -> Reads[None]:
        pieces, value = list[str](), list[str]()
        if not (yield from cursor.through((self.key_close,), pieces.append)):
            return
        key, _, flag = reply.spell("".join(pieces)).strip().partition(_STRING_FLAG)
        types = ({"string"} if flag == "true" else set()) if flag else argument_types(schema, key)
        reply.add_arguments(f"{before}{quote(key)}: ")
        if self.value_open:
            yield from cursor.skip()
        yield from cursor.take(self.value_open + self.padding, self.value_open)
        if types == {"string"}:
            reply.add_arguments('"')
            if (yield from self._read_value(cursor, lambda text: reply.add_arguments(quote(reply.spell(text))[1:-1]))):
                reply.add_arguments('"')
        elif (yield from self._read_value(cursor, value.append)):
            reply.add_arguments(as_json(reply.spell("".join(value)), types))

    def _read_value(self, cursor: Cursor, write: Write) -> Reads[bool]:
        """A value may mention its closing tag, so that counts only where the call goes on as it should."""
        while found := (yield from cursor.through((self.padding + self.value_close, self.value_close), write)):
            space = yield from cursor.skip()
            if (yield from cursor.peek(self.key_open, self.call_close, self.close)) or cursor.ended:
                return True
            write(found + space)
        return False

    def call_rule(self, lark: Lark, name: str, schema: Any) -> str:
        header = f"{literal(name)} {lark.marker(self.name_close)}"
        return f"{header} {self.arguments_rule(lark, schema)} {GAP} {lark.marker(self.call_close)}"

    def arguments_rule(self, lark: Lark, schema: Any) -> str:
        grammar = _XmlGrammar(lark, schema, self)
        objects = [branch for branch in grammar.branches(grammar.root) if branch["type"] == "object"]
        return lark.either(grammar.members(branch, r"/[^<>\x22\s]+/", "") for branch in objects)


class _XmlGrammar(ArgumentsGrammar):
    def __init__(self, lark: Lark, schema: Any, syntax: XmlCalls) -> None:
        super().__init__(lark, schema)
        self._syntax = syntax

    def member(self, key: str, schema: Any) -> str:
        lark, syntax = self.lark, self._syntax
        branches, close = list(self.branches(schema)), syntax.padding + syntax.value_close
        values = []
        if strings := [f"({self.string(branch)})" for branch in branches if branch["type"] == "string"]:
            text = lark.text_without([syntax.value_close], " | ".join(strings))
            values.append(f"{self._before_value('true')} {lark.text_then(close, text)}")
        if others := [branch for branch in branches if branch["type"] != "string"]:
            value = self.json({"anyOf": others})
            values.append(f"{self._before_value('false')} {value} {lark.marker(close)}")
        return lark.rule(f"{GAP} {lark.marker(syntax.key_open)} {key} {lark.either(values)}")

    def _before_value(self, flag: str) -> str:
        syntax, marker = self._syntax, self.lark.marker
        key_close = marker((_STRING_FLAG + flag if syntax.flags_strings else "") + syntax.key_close + syntax.padding)
        return self.lark.spaced(key_close, marker(syntax.value_open))


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def as_json(text: str, types: set[str]) -> str:
    """The text as a value of one of the types, or of any if there are none. Failing that, as a string."""
    bare = text.strip()
    try:
        value = json.loads(bare, parse_constant=int)  # Which refuses NaN.
    except (ValueError, RecursionError):
        try:  # Some templates write True and None, and teach the model to.
            value = _python_value(bare)
            bare = json.dumps(value, allow_nan=False)
        except (ValueError, TypeError):
            return quote(text)
    kind = type_of(value)
    fits = kind in types or (kind in ("integer", "number") and types & {"integer", "number"})
    return bare if fits and kind != "string" else quote(text) if "string" in types else bare


def _python_value(text: str) -> Any:
    if len(text) <= _LONGEST_PYTHON_VALUE and (text in ("True", "False", "None") or text.startswith(("[", "{"))):
        with suppress(SyntaxError, MemoryError, RecursionError), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    raise ValueError
