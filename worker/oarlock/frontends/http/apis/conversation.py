"""What the three APIs that take a conversation share."""

from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import msgspec

from oarlock.api.limits import MAX_MESSAGES
from oarlock.frontends.http.apis.options import Options
from oarlock.frontends.http.body import typed
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.requests.checks import check_count
from oarlock.serving.service import Service
from oarlock.serving.types import GenerateRequest

_Entry = TypeVar("_Entry")
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class ConversationOptions(Options, kw_only=True):
    advice: ClassVar[dict[str, str]] = Options.advice | {
        "chat_template": "only --chat-template can set it",
        "enable_thinking": "put it in chat_template_kwargs",
    }

    chat_template_kwargs: dict[str, Any] = {}
    thinking_token_budget: int | None = None

    def request(self, service: Service, json_schema: str | None = None, **fields: Any) -> GenerateRequest:
        usual = {"chat_template_kwargs": self.chat_template_kwargs, "thinking_token_budget": self.thinking_token_budget}
        return super().request(service, json_schema, **usual | fields)


def entries(field: str, values: list[Any], kind: type[_Entry]) -> Iterator[tuple[str, _Entry]]:
    """Each with its path, for errors. They are counted before any is read."""
    check_count(field, values, MAX_MESSAGES)
    for index, value in enumerate(values):
        yield (path := f"{field}[{index}]"), typed(path, value, kind)


class _Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


def read_content(field: str, content: str | list[Any] | None) -> str | list[str]:
    """Text, whole or in parts."""
    if not isinstance(content, list):
        return content or ""
    parts = []
    for path, part in entries(field, content, _Part):
        if part.type not in _TEXT_TYPES:
            raise InvalidArgument(f"{path}: type={part.type!r} is not supported; messages may hold only text")
        if (text := part.refusal if part.type == "refusal" else part.text) is None:
            raise InvalidArgument(f"{path} has no text")
        parts.append(text)
    return simplest(parts)


def simplest(parts: list[str]) -> str | list[str]:
    return parts if len(parts) > 1 else "".join(parts)


def as_parts(content: Any) -> list[str]:
    return list(content) if not isinstance(content, str) else [content] if content else []


def function_tool(name: str, description: str | None, parameters: object, strict: bool | None) -> dict[str, Any]:
    """As Chat Completions spells it, which is what templates expect."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def read_tool_choice(choice: str | dict[str, Any], parallel: bool) -> dict[str, Any]:
    """The request's fields, from either of OpenAI's spellings. Chat Completions nests what Responses leaves flat."""
    names: list[str] = []
    match choice:
        case "auto" | "none" | "required":
            mode = choice
        case {"type": "function"}:
            mode, names, parallel = "required", [_function_name(choice)], False
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}} | {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": [*tools],
        } if tools:
            names = [_function_name(tool) for tool in tools]
        case _:
            raise InvalidArgument("tool_choice must be auto, none, required, a function or allowed_tools")
    return {"tool_choice": mode, "tool_names": names, "parallel_tool_calls": parallel}


def _function_name(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return name
    raise InvalidArgument("tool_choice must give a function's name")
