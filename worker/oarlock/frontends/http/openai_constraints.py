"""The constraints of an OpenAI body that the gateway would drop without a word."""

from typing import Any

import msgspec

from oarlock.api import generation_pb2 as pb
from oarlock.serving.types import ANY_OBJECT

_DROPPED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


class _StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's extension."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


def read_structured_outputs(fields: dict[str, msgspec.Raw], chat: bool) -> pb.GenerateRequest:
    """Raises ValueError for any other field that would be dropped."""
    for name in (*_DROPPED, "json_schema" if chat else "response_format"):
        if name in fields and msgspec.json.decode(fields[name]) not in (None, {"type": "text"}):
            raise ValueError(f"{name} is not supported here; use structured_outputs")
    try:
        given = msgspec.json.decode(fields.get("structured_outputs", b"null"), type=_StructuredOutputs | None)
    except msgspec.ValidationError as error:
        raise ValueError(f"structured_outputs: {error}") from error
    if given is None:
        return pb.GenerateRequest()
    schema = msgspec.json.encode(given.json).decode() if isinstance(given.json, dict) else given.json
    return pb.GenerateRequest(
        json_schema=ANY_OBJECT if schema is None and given.json_object else schema,
        regex=given.regex,
        choices=None if given.choice is None else pb.Choices(texts=given.choice),
        grammar=given.grammar,
    )
