"""Syntaxes whose arguments are JSON, which is passed on as the model writes it."""

import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from oarlock.serving.syntax.calls import CallSyntax, is_name
from oarlock.serving.syntax.cursor import SPACE, Cursor, Reads, Write, discard
from oarlock.serving.syntax.lark import ANY_TEXT, GAP, Lark, literal
from oarlock.serving.syntax.reply import Reply, Tools

_PUNCTUATION = ('"', "{", "}", "[", "]", ",")
_IN_STRING = ('"', '\\"', "\\\\")
_CONTROL_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_NAME_KEYS, _ARGUMENT_KEYS = ("name", "function"), ("arguments", "parameters")
_LIST_GAPS = SPACE + "[],;"


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallSyntax):
    """Each call is an object with a name and arguments, in either order."""

    arguments_key: str = "arguments"

    def read_calls(self, cursor: Cursor, reply: Reply, gaps: str = SPACE) -> Reads[None]:
        return super().read_calls(cursor, reply, _LIST_GAPS)

    def read_call(self, cursor: Cursor, reply: Reply) -> Reads[bool]:
        return _read_object(cursor, reply, self.close, certain=True)

    def call_rule(self, lark: Lark, name: str, schema: Any) -> str:
        return f'{self._head(lark, name)} {lark.json(schema)} "}}"'

    def _head(self, lark: Lark, name: str) -> str:
        quoted = literal(json.dumps(name, ensure_ascii=False))
        return lark.terminal(rf'/\{{"name": ?/ {quoted} /, ?"{self.arguments_key}": ?/')


@dataclass(frozen=True, kw_only=True)
class BareCalls(JsonCalls):
    """Llama's. No marker need come first, so an object is a call only if it names a tool and has arguments."""

    @property
    def first_triggers(self) -> tuple[str, ...]:
        return ("{",)

    def read_call(self, cursor: Cursor, reply: Reply) -> Reads[bool]:
        return _read_object(cursor, reply, "", certain=False)

    def rule(self, lark: Lark, tools: Tools, parallel: bool, after_text: bool = False) -> str:
        heads = {name: self._head(lark, name) if after_text else self._head_in_pieces(name) for name in tools}
        call = lark.either(f'{heads[name]} {lark.json(schema)} "}}"' for name, schema in tools.items())
        tag = [f"<[{piece}]>?" for piece in lark.markers.split(self.open) if isinstance(piece, int)]
        return " ".join([*tag, call])  # Templates take one call a turn, and models that may repeat it often do.

    def _head_in_pieces(self, name: str) -> str:
        """The longest lexeme wins, so these are the ones that a JSON answer would begin with."""
        first, value, second = (
            literal(json.dumps(each, ensure_ascii=False)) for each in ("name", name, self.arguments_key)
        )
        return f'"{{" {first} ":" " "? {value} "," " "? {second} ":" " "?'

    def free_text(self, lark: Lark, but: str = "") -> str:
        keys = "|".join(("type", *_NAME_KEYS, *_ARGUMENT_KEYS))
        return lark.text_without(self.triggers, rf'{ANY_TEXT} & ~/\s*\{{\s*"({keys})"(?s:.*)/')


@dataclass(frozen=True, kw_only=True)
class HeadedCalls(CallSyntax):
    """Each call is a header with its name, and then its arguments."""

    name_prefix: str = ""
    arguments_open: str
    numbered: bool = False  # Kimi's header is the call's id, which its template writes back.

    def new_id(self, name: str, number: int) -> str:
        return f"{self.name_prefix}{name}:{number}" if self.numbered else super().new_id(name, number)

    def read_call(self, cursor: Cursor, reply: Reply) -> Reads[bool]:
        if not (yield from cursor.take(self.call_open)):
            return False
        header: list[str] = []
        yield from cursor.until((self.arguments_open, "{", self.call_close), header.append)
        name = reply.spell("".join(header)).strip().removeprefix(self.name_prefix).strip()
        name = re.sub(r":\d+$", "", name) if self.numbered else name
        if not is_name(name) or cursor.cut_here:
            return False
        reply.begin_call(name)
        yield from cursor.take(self.arguments_open)
        yield from read_arguments(cursor, reply, reply.add_arguments, (self.call_close, self.close))
        yield from cursor.through((self.call_close,), discard)
        return True

    def call_rule(self, lark: Lark, name: str, schema: Any) -> str:
        header = f"{lark.marker(self.name_prefix)} {literal(name)} {'/:[0-9]{1,4}/' if self.numbered else ''}"
        return lark.spaced(header, lark.marker(self.arguments_open), lark.json(schema), lark.marker(self.call_close))


@dataclass(frozen=True, kw_only=True)
class MistralCalls(JsonCalls):
    """The marker is followed by a JSON list or, from the tokenizer's version 11, by one call's name. Both are read."""

    listed: bool
    id_open: str = "[CALL_ID]"
    arguments_open: str = "[ARGS]"

    def new_id(self, name: str, number: int) -> str:
        return secrets.token_hex(5)[:9]  # As its templates demand.

    def read_calls(self, cursor: Cursor, reply: Reply, gaps: str = SPACE) -> Reads[None]:
        yield from cursor.skip()
        if (yield from cursor.peek("[", "{")):
            yield from super().read_calls(cursor, reply)
            return
        header: list[str] = []
        found = yield from cursor.until((self.arguments_open, self.id_open, "{", "\n", self.open), header.append)
        if found in (self.arguments_open, self.id_open, "{") and is_name(name := "".join(header).strip()):
            reply.begin_call(name)
            yield from cursor.until(("{", self.open), discard)
            yield from read_arguments(cursor, reply, reply.add_arguments, (self.open,))
            cursor.record()

    def call_rule(self, lark: Lark, name: str, schema: Any) -> str:
        call_id = "/[a-zA-Z0-9]{9}/"
        if self.listed:
            return rf'{self._head(lark, name)} {lark.json(schema)} (/, ?"id": ?"/ {call_id} "\"")? "}}"'
        header = f"{literal(name)} ({lark.marker(self.id_open)} {call_id})?"
        return f"{header} {lark.marker(self.arguments_open)} {lark.json(schema)}"

    def rule(self, lark: Lark, tools: Tools, parallel: bool, after_text: bool = False) -> str:
        if not self.listed:
            return super().rule(lark, tools, parallel, after_text)
        call = lark.either(self.call_rule(lark, name, schema) for name, schema in tools.items())
        more = f'("," {GAP} {call})*' if parallel else ""
        opening = lark.text_then(self.open) if after_text else lark.marker(self.open)
        return f'{opening} {GAP} "[" {call} {more} "]"'


def read_arguments(cursor: Cursor, reply: Reply, write: Write, ends: tuple[str, ...]) -> Reads[None]:
    """An object streams. One that the model has put in a string is taken out, and nothing at all is an empty one."""
    yield from cursor.skip()
    if (yield from cursor.peek("{")):
        yield from _read_value(cursor, write, ends)
        return
    text = yield from _whole_value(cursor, reply, ends)
    if not cursor.cut_here:
        text = _string(text) if text.startswith('"') else text
        write("{}" if text in ("", "null") else text)


def _read_object(cursor: Cursor, reply: Reply, end: str, certain: bool) -> Reads[bool]:
    if not (yield from cursor.take("{")):
        return False
    name, begun, early = "", False, list[str]()
    has_arguments = False
    while True:
        yield from cursor.skip(SPACE + ",")
        if not (yield from cursor.peek('"')):
            break
        key = _string((yield from _whole_value(cursor, reply, (end,))))
        yield from cursor.skip(SPACE + ":")
        if key in _ARGUMENT_KEYS and not has_arguments:
            has_arguments = True
            if name and not begun:
                begun = True
                reply.begin_call(name)
            yield from read_arguments(cursor, reply, reply.add_arguments if begun else early.append, (end,))
        elif key in _NAME_KEYS and not name:
            name = _string((yield from _whole_value(cursor, reply, (end,))))
            if not (name if certain else name in reply.tools):
                return False
        elif certain or begun or key == "type":
            yield from _read_value(cursor, discard, (end,))
        else:
            return False
    closed = yield from cursor.take("}")
    if not begun and name and (has_arguments or (certain and closed)):
        begun = True
        reply.begin_call(name)
        reply.add_arguments("".join(early) if has_arguments else "{}")
    if begun:
        yield from cursor.skip(SPACE + "}")
    return begun


def _read_value(cursor: Cursor, write: Write, ends: tuple[str, ...]) -> Reads[None]:
    """Up to the end of one JSON value, or to one of `ends` outside its strings. It checks only the nesting."""
    depth = 0
    while (found := (yield from cursor.until((*_PUNCTUATION, *ends), write))) in _PUNCTUATION:
        if not depth and found in ",]}":
            return
        write((yield from cursor.take(found)))
        if found == '"':
            yield from read_string(cursor, write)
        depth += (found in "{[") - (found in "]}")
        if not depth:
            return


def read_string(cursor: Cursor, write: Write) -> Reads[None]:
    """From after its first quote. Models put real line breaks in long strings, which JSON forbids."""
    while found := (yield from cursor.through(_IN_STRING, lambda text: write(text.translate(_CONTROL_ESCAPES)))):
        write(found)
        if found == '"':
            return


def _whole_value(cursor: Cursor, reply: Reply, ends: tuple[str, ...]) -> Reads[str]:
    pieces: list[str] = []
    yield from _read_value(cursor, pieces.append, ends)
    return reply.spell("".join(pieces)).strip()


def _string(text: str) -> str:
    """The value of a JSON string, or nothing for any other text."""
    with suppress(ValueError):
        if text.startswith('"'):
            return str(json.loads(text).encode(errors="replace").decode())
    return ""
