"""Gemma 4's calls, whose arguments are like JSON with bare keys and a token for a quote."""

from dataclasses import dataclass
from typing import Any

from oarlock.serving.syntax.arguments import ArgumentsGrammar, Schema, type_of
from oarlock.serving.syntax.calls import CallSyntax, is_name
from oarlock.serving.syntax.cursor import Cursor, Reads, discard
from oarlock.serving.syntax.json_calls import read_string
from oarlock.serving.syntax.lark import Lark, literal
from oarlock.serving.syntax.reply import Reply
from oarlock.serving.syntax.xml_calls import as_json, quote

_PUNCTUATION = ("{", "}", "[", "]", ",", ":")
_ANY_KEY = r"/[\w.-]+/"


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(CallSyntax):
    quote: str

    def read_call(self, cursor: Cursor, reply: Reply) -> Reads[bool]:
        if not (yield from cursor.take(self.call_open)):
            return False
        header: list[str] = []
        found = yield from cursor.until(("{", "\n", self.call_close), header.append)
        name = "".join(header).strip().removeprefix("call:")
        if found not in ("{", self.call_close) or not is_name(name):
            return False
        reply.begin_call(name)
        if found == "{":
            yield from self._read_arguments(cursor, reply)
        else:
            reply.add_arguments("{}")
        yield from cursor.through((self.call_close,), discard)
        return True

    def _read_arguments(self, cursor: Cursor, reply: Reply) -> Reads[None]:
        write, nesting, at_key = reply.add_arguments, list[str](), False
        while True:
            pieces: list[str] = []
            yield from cursor.skip()
            # A bare value may have a colon in it.
            ends = (*(_PUNCTUATION if at_key else _PUNCTUATION[:-1]), self.quote, self.call_close)
            found = (yield from cursor.peek(":", '"')) or (yield from cursor.until(ends, pieces.append))
            if found in ("", self.call_close):
                return
            if word := reply.spell("".join(pieces)).strip():
                write(quote(word) if at_key else as_json(word, set()))
            yield from cursor.take(found)
            if found == self.quote:
                write('"')
                if (yield from cursor.through((self.quote,), lambda text: write(quote(reply.spell(text))[1:-1]))):
                    write('"')
            elif found == '"':
                write(found)
                yield from read_string(cursor, write)
            else:
                write(found + " " if found in ",:" else found)
                if found in "{[":
                    nesting.append(found)
                elif found in "]}" and nesting.pop() and not nesting:
                    return
                at_key = found in "{," and nesting[-1] == "{"

    def call_rule(self, lark: Lark, name: str, schema: Any) -> str:
        grammar = _GemmaGrammar(lark, schema, self.quote)
        return f"{literal('call:' + name)} {grammar.value(grammar.root)} {lark.marker(self.call_close)}"


class _GemmaGrammar(ArgumentsGrammar):
    def __init__(self, lark: Lark, schema: Any, quote: str) -> None:
        super().__init__(lark, schema)
        self._quote = quote
        self._rules: dict[str, str] = {}

    def member(self, key: str, schema: Any) -> str:
        return self.lark.rule(f'{key} ":" {self.value(schema)}')

    def value(self, schema: Any) -> str:
        """A rule is named before it is written, since a schema may refer to itself."""
        if (key := repr(schema)) not in self._rules:
            self._rules[key] = name = self.lark.new_name()
            self.lark.define(name, self.lark.either(map(self._branch, self.branches(schema))))
        return self._rules[key]

    def _branch(self, schema: Schema) -> str:
        lark, kind = self.lark, schema["type"]
        if "const" in schema and kind in ("object", "array"):
            schema = _exactly(schema["const"])
        if kind == "string":
            text = lark.text_without([self._quote], self.string(schema))
            return f"{lark.marker(self._quote)} {lark.text_then(self._quote, text)}"
        if kind == "object":  # Its template sorts the keys, so that is the order that the model knows.
            return f'"{{" {self.members(schema, _ANY_KEY, literal(","), sort=True)} "}}"'
        if kind == "array":
            return f'"[" {self._items(schema)} "]"'
        return self.json(schema)

    def _items(self, schema: Schema) -> str:
        prefix, others = schema.get("prefixItems", []), schema.get("items", True)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if others is False:
            most = len(prefix) if most is None else min(most, len(prefix))
        if most is not None and least > most:
            raise ValueError("no text can match it")
        leading = (prefix or [others])[: None if most is None else int(most)]
        rest = ""
        if most is None or most > len(leading):
            repeats = f"{max(least - len(leading), 0)},{'' if most is None else int(most) - len(leading)}"
            rest = f'("," {self.value(others)}){{{repeats}}}'
        for index in reversed(range(len(leading))):
            items = f"{literal(',' if index else '')} {self.value(leading[index])} {rest}"
            rest = self.lark.either([items] if index < least else [items, ""])
        return rest


def _exactly(value: Any) -> Schema:
    if type_of(value) == "array":
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    return {"properties": {key: {"const": item} for key, item in value.items()}, "required": list(value)}
