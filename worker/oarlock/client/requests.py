"""Keyword arguments to request messages. The server checks the values."""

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
    ignore_eos: bool | None
    cache_salt: str | None


class InvalidRequest(grpc.RpcError, ValueError):
    """A value that no request can carry. It reads like the server's own refusal."""

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.INVALID_ARGUMENT

    def details(self) -> str:
        return str(self)


def build_request(kind: type[MessageT], /, **fields: Any) -> MessageT:
    request = kind()
    for name, value in fields.items():
        field: dict[str, Any] = {name: [value] if name == "stop" and isinstance(value, str) else value}
        try:
            request.MergeFrom(kind(**field))  # One at a time, since protobuf's errors do not name the field.
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidRequest(f"{name}: {error}") from None
    return request
