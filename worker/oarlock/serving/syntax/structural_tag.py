"""Structural tags, the JSON in which vLLM's callers describe a whole reply, as Lark."""

import json
from typing import Any, Union

import msgspec
from msgspec import Struct

from oarlock.core.requests import Constraint
from oarlock.serving.syntax.catalog import DEEPSEEK_XML, GLM, MINIMAX, QWEN_XML
from oarlock.serving.syntax.lark import GAP, Lark

_XML_STYLES = {"qwen_xml": QWEN_XML, "minimax_xml": MINIMAX, "deepseek_xml": DEEPSEEK_XML, "glm_xml": GLM}


class _Format(Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class _Constant(_Format, tag="const_string"):
    value: str


class _AnyText(_Format, tag="any_text"):
    excludes: list[str] = msgspec.field(default_factory=list)


class _Json(_Format, tag="json_schema"):
    json_schema: bool | dict[str, Any]
    style: str = "json"


class _QwenXml(_Json, tag="qwen_xml_parameter"):
    style: str = "qwen_xml"


class _Regex(_Format, tag="regex"):
    pattern: str


class _Grammar(_Format, tag="grammar"):
    grammar: str


class _Sequence(_Format, tag="sequence"):
    elements: list["_Any"]


class _Or(_Format, tag="or"):
    elements: list["_Any"]


class _Repeat(_Format, tag="repeat"):
    content: "_Any"
    min: int = 0
    max: int = -1


class _Optional(_Repeat, tag="optional"):
    max: int = 1


class _Star(_Repeat, tag="star"):
    pass


class _Plus(_Repeat, tag="plus"):
    min: int = 1


class _Tag(_Format, tag="tag"):
    begin: str
    content: "_Any"
    end: str | list[str]


class _Tags(_Format, kw_only=True):
    tags: list[_Tag]
    at_least_one: bool = False
    stop_after_first: bool = False


class _Triggered(_Tags, tag="triggered_tags"):
    triggers: list[str]
    excludes: list[str] = msgspec.field(default_factory=list)


class _Separated(_Tags, tag="tags_with_separator"):
    separator: str


_Any = Union[  # noqa: UP007
    _Constant, _AnyText, _Json, _QwenXml, _Regex, _Grammar, _Sequence, _Or, _Repeat, _Optional, _Star, _Plus, _Tag,
    _Triggered, _Separated,
]  # fmt: skip


class _Structure(Struct):
    begin: str
    schema: bool | dict[str, Any] | str
    end: str


class _Document(Struct, forbid_unknown_fields=True):
    type: str = ""
    format: _Any | None = None
    structures: list[_Structure] = msgspec.field(default_factory=list)  # This and the next are the older form.
    triggers: list[str] = msgspec.field(default_factory=list)


def structural_tag_rule(lark: Lark, text: str) -> str:
    """A token's text stands for that token here, so `lark` should have every token that is not text."""
    document = msgspec.json.decode(text, type=_Document)
    if document.format:
        return _rule(lark, document.format, "")
    tags = [
        _Tag(each.begin, _Json(json.loads(each.schema) if isinstance(each.schema, str) else each.schema), each.end)
        for each in document.structures
    ]
    return _rule(lark, _Triggered(document.triggers, tags=tags), "")


def _rule(lark: Lark, format: _Any, end: str) -> str:
    """The format and then `end`, which is what stops free text."""
    match format:
        case _AnyText():
            return _text(lark, format.excludes, end)
        case _Constant():
            return lark.marker(format.value + end)
        case _Sequence():
            rest = ""
            for element in reversed(format.elements):
                if isinstance(element, _Constant):
                    end = element.value + end
                else:
                    rest, end = f"{_rule(lark, element, end)} {rest}", ""
            return f"{lark.marker(end)} {rest}"
        case _Or():
            return lark.either(_rule(lark, element, end) for element in format.elements)
        case _Tag():
            return f"{lark.marker(format.begin)} {_tag_rest(lark, format)} {lark.marker(end)}"
        case _Triggered():
            return _triggered(lark, format, end)
        case _Separated():
            tag = lark.either(_rule(lark, each, "") for each in format.tags)
            tags = tag if format.stop_after_first else f"{tag} ({lark.marker(format.separator)} {tag})*"
            body = tags if format.at_least_one else f"({tags})?"
        case _Repeat():
            repeated = lark.either([_rule(lark, format.content, "")])
            body = f"{repeated}{{{format.min},{'' if format.max < 0 else format.max}}}"
        case _Json(style="json"):
            body = lark.json(format.json_schema)
        case _Json():
            if format.style not in _XML_STYLES:
                raise ValueError(f"the style {format.style} is not supported")
            body = f"{_XML_STYLES[format.style].arguments_rule(lark, format.json_schema)} {GAP}"
        case _Regex():
            body = lark.part(Constraint("regex", format.pattern))
        case _Grammar():
            body = lark.part(Constraint("grammar", format.grammar))
    return f"{body} {lark.marker(end)}"


def _text(lark: Lark, excludes: list[str], end: str) -> str:
    text = lark.text_without(excludes)
    return lark.text_then(end, text) if end else text


def _tag_rest(lark: Lark, tag: _Tag) -> str:
    return lark.either(_rule(lark, tag.content, end) for end in ([tag.end] if isinstance(tag.end, str) else tag.end))


def _triggered(lark: Lark, format: _Triggered, end: str) -> str:
    text, at_once, after_text = lark.text_without([*format.triggers, *format.excludes]), [], []
    for tag in format.tags:
        if not (trigger := next((each for each in format.triggers if each and tag.begin.startswith(each)), None)):
            raise ValueError(f"no trigger begins {tag.begin}")
        spelt = lark.markers.split(tag.begin)[0]
        cut = len(trigger) if isinstance(spelt, str) and len(spelt) >= len(trigger) else len(tag.begin)
        rest = f"{lark.marker(tag.begin[cut:])} {_tag_rest(lark, tag)}"
        at_once.append(f"{lark.marker(tag.begin[:cut])} {rest}")
        after_text.append(f"{lark.text_then(tag.begin[:cut], text)} {rest}")
    first, later = lark.either(at_once), lark.either(after_text)
    last_text = lark.text_then(end, text) if end else text
    if format.stop_after_first:
        return lark.either(
            [f"{first} {lark.marker(end)}"] if format.at_least_one else [f"{later} {lark.marker(end)}", last_text]
        )
    return f"{first if format.at_least_one else ''} {later}* {last_text}"
