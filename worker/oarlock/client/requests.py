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
    messages: Sequence[Mapping[str, str]] | None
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
    if name == "stop" and isinstance(value, str):
        return [value]
    if name == "json_schema" and not isinstance(value, str | None):
        return json.dumps(dict(value) if isinstance(value, Mapping) else value, ensure_ascii=False)
    if name == "choices" and value is not None:
        if isinstance(value, str):
            raise TypeError("expected a list of strings, and not one string")
        return {"texts": value}
    return value
