"""Grammars for arguments that are not written as JSON, and so are beyond llguidance's own reading of a schema."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llguidance import regex_to_lark

from oarlock.core.schema import FORMAT_PATTERNS, enforceable, resolve
from oarlock.serving.syntax.lark import ANY_TEXT, Lark, literal

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_MOST_BRANCHES = 4096
_MOST_ALTERNATIVES = 64  # That a parser looks at for one argument, since it runs on the driver's loop.

Schema = dict[str, Any]


class ArgumentsGrammar(ABC):
    def __init__(self, lark: Lark, schema: Any) -> None:
        self.lark = lark
        self.root = enforceable(schema)
        self._steps = 0
        self._json: dict[str, str] = {}

    @abstractmethod
    def member(self, key: str, schema: Any) -> str:
        """`key` is an expression."""

    def members(self, schema: Schema, other_key: str, separator: str, sort: bool = False) -> str:
        """An object's properties in order. Others may follow only if the schema names none, or asks for them."""
        if unsupported := schema.keys() & {"patternProperties", "minProperties", "maxProperties"}:
            raise ValueError(f"{min(unsupported)} is not supported in this model's syntax of calls")
        required = dict.fromkeys(schema.get("required", ()))
        others = schema.get("additionalProperties", "properties" not in schema)
        properties = dict(schema.get("properties", {}))
        for key in required:
            properties.setdefault(key, schema.get("additionalProperties", True))
        keys = sorted(properties, key=str.lower) if sort else list(properties)
        lark, first, later = self.lark, "", ""  # What may follow, when nothing has been written and when something has.
        if others is not False:
            taken = f" & ~({' | '.join(filter(None, map(literal, keys)))})" if any(keys) else ""
            other = self.member(lark.terminal(other_key + taken), others)
            later = lark.rule(f"({separator} {other})*")
            first = lark.rule(f"({other} {later})?")
        for key in reversed(keys):
            if properties[key] is False and key not in required:
                continue
            member = f"{self.member(literal(key), properties[key])} {later}"
            first = lark.either([member] if key in required else [member, first])
            later = lark.either([f"{separator} {member}"] if key in required else [f"{separator} {member}", later])
        return first

    def branches(self, schema: Any) -> Iterator[Schema]:
        """Schemas that together are this one. Each has one `type`, a `const` if any, and no reference or union."""
        self._steps += 1
        if self._steps > _MOST_BRANCHES * 16:
            raise ValueError("it has too many alternatives")
        if schema is False:
            return
        rest = {} if schema is True else dict(schema)
        if "$ref" in rest:
            yield from self.branches(_merged(resolve(self.root, rest.pop("$ref")), rest))
        elif "allOf" in rest:
            parts = [list(self.branches(each)) for each in rest.pop("allOf")]
            merged = list(self.branches(rest))
            for part in parts:
                merged = [_merged(a, b) for a in merged for b in part[:_MOST_BRANCHES] if a["type"] == b["type"]]
                if len(merged) > _MOST_BRANCHES:
                    raise ValueError("it has too many alternatives")
            yield from merged
        elif union := next((key for key in ("anyOf", "oneOf") if key in rest), None):
            options = [list(self.branches(_merged(each, rest))) for each in rest.pop(union)]
            if union == "oneOf":  # The mask worker refuses it unless its branches exclude each other.
                self.json(schema)
            yield from (branch for option in options for branch in option)
        else:
            types = rest.get("type", _ALL_TYPES)
            types = [types] if isinstance(types, str) else types
            if "enum" in rest or "const" in rest:
                for value in [rest["const"]] if "const" in rest else rest.pop("enum"):
                    if (kind := type_of(value)) in types or (kind == "integer" and "number" in types):
                        yield rest | {"type": kind, "const": value}
            else:
                yield from (rest | {"type": kind} for kind in types)

    def json(self, schema: Schema) -> str:
        """A value in JSON. Each distinct one copies the definitions that it needs, within the grammar's limit."""
        if (key := repr(schema)) not in self._json:
            self._json[key] = self.lark.json(enforceable(schema, self.root))
        return self._json[key]

    def string(self, schema: Schema) -> str:
        """A terminal for its text, which has no quotes or escapes."""
        if "const" in schema:
            return literal(schema["const"]) or '""'
        terms = [ANY_TEXT]
        if schema.keys() & {"minLength", "maxLength"}:
            least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
            terms = [f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"]
        if "format" in schema:
            terms.append(f"/{regex_to_lark(FORMAT_PATTERNS[schema['format']], use_ascii='')}/")
        if (pattern := schema.get("pattern")) is not None:
            start, end = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
            body = regex_to_lark(pattern[start : len(pattern) - end] or "()", use_ascii="dw")
            terms.append(f"/{'' if start else '(?s:.*)'}({body}){'' if end else '(?s:.*)'}/")
        return " & ".join(terms)


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def argument_types(root: Any, key: str) -> set[str]:
    """The JSON types that a tool's schema allows for an argument. Empty if it does not say."""
    schemas = [
        properties[key]
        for schema in _alternatives(root, [root])
        if isinstance(properties := schema.get("properties"), dict) and key in properties
    ]
    types: set[str] = set()
    for schema in _alternatives(root, schemas or [root.get("additionalProperties")]):
        stated = schema.get("type")
        types.update(kind for kind in (stated if isinstance(stated, list) else [stated]) if isinstance(kind, str))
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if stated is None and isinstance(values, list):
            types.update(map(type_of, values[:_MOST_BRANCHES]))
        if schema.get("nullable"):
            types.add("null")
    return types


def _alternatives(root: Any, pending: list[Any]) -> Iterator[Schema]:
    """Nothing has checked a tool's schema unless it is enforced, so this passes over whatever is malformed."""
    seen: set[int] = set()
    while pending and len(seen) < _MOST_ALTERNATIVES:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            with suppress(ValueError):
                pending += [resolve(root, schema["$ref"])] if "$ref" in schema else []
            for key in ("anyOf", "oneOf", "allOf"):
                pending += schema[key][:_MOST_ALTERNATIVES] if isinstance(schema.get(key), list) else []


def _merged(schema: Any, other: Schema) -> Any:
    if isinstance(schema, bool):
        return schema and other
    merged = other | schema
    for key in schema.keys() & other.keys():
        if key == "required":
            merged[key] = [*other[key], *schema[key]]
        elif key == "properties":
            both = {
                name: {"allOf": [other[key][name], each]} for name, each in schema[key].items() if name in other[key]
            }
            merged[key] = other[key] | schema[key] | both
        elif schema[key] != other[key] and key != "$defs":
            raise ValueError(f"two values of {key} for one argument are not supported in this model's syntax of calls")
    return merged
