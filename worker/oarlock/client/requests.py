"""Keyword arguments to request messages. The server checks the values."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar

import grpc
from google.protobuf.message import Message

MessageT = TypeVar("MessageT", bound=Message)


class ScoreOptions(TypedDict, total=False):
    """None leaves a field unset."""

    token_ids: Sequence[int] | None
    messages: Sequence[Mapping[str, Any]] | None
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    thinking: bool | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    add_special_tokens: bool | None
    logprobs: int | None
    adapter: str | None
    priority: int | None
    request_id: str | None


class GenerateOptions(ScoreOptions, total=False):
    max_tokens: int | None
    min_tokens: int | None
    prompt_logprobs: int | None
    n: int | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    cache_salt: str | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    structural_tag: Mapping[str, Any] | str | None
    skip_special_tokens: bool | None
    tool_choice: str | None
    tool_names: Sequence[str] | None
    parallel_tool_calls: bool | None
    thinking_token_budget: int | None


class InvalidRequest(grpc.RpcError, ValueError):
    """A value that no request can carry. It reads like the server's own refusal."""

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.INVALID_ARGUMENT

    def details(self) -> str:
        return str(self)


def build_request(kind: type[MessageT], /, **fields: Any) -> MessageT:
    request = kind()
    for name, value in fields.items():
        try:  # One at a time, since protobuf's errors do not name the field.
            request.MergeFrom(kind(**{name: _as_field(name, value)}))
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidRequest(f"{name}: {error}") from None
    return request


def _as_field(name: str, value: Any) -> Any:
    if name in ("stop", "tool_names") and isinstance(value, str):
        return [value]
    if name in ("json_schema", "structural_tag", "chat_template_kwargs") and value is not None:
        return _as_json(value)
    if name == "tools" and value is not None:
        return [_as_json(tool) for tool in value]
    if name == "messages" and value is not None:
        return [_as_message(message) if isinstance(message, Mapping) else message for message in value]
    if name == "choices" and value is not None:
        if isinstance(value, str):
            raise TypeError("expected a list of strings, and not one string")
        return {"texts": value}
    return value


def _as_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """Takes a message of Chat Completions too."""
    fields = {"reasoning" if name == "reasoning_content" else name: value for name, value in message.items()}
    if calls := fields.get("tool_calls"):
        functions = [(call.get("id"), call.get("function", call)) for call in map(dict, calls)]
        fields["tool_calls"] = [
            {"id": call_id, "name": function.get("name"), "arguments": _as_json(function.get("arguments") or "")}
            for call_id, function in functions
        ]
    return fields


def _as_json(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(dict(value) if isinstance(value, Mapping) else value, ensure_ascii=False)
