"""The routes that generate nothing: models, tokens and adapters."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from importlib import metadata
from typing import ClassVar

from oarlock.api.limits import MAX_DETOKENIZED
from oarlock.frontends.http.apis.chat import ChatCompletion
from oarlock.frontends.http.apis.completions import TextCompletion
from oarlock.frontends.http.apis.exchange import Exchange, Json
from oarlock.frontends.http.apis.messages import Message
from oarlock.frontends.http.apis.options import adapter_of
from oarlock.frontends.http.apis.responses import Response
from oarlock.frontends.http.body import Body, typed
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.requests.admission import CallContext
from oarlock.serving.requests.checks import check_count, check_token_ids
from oarlock.serving.service import Service

_STARTED = int(time.time())

Work = Callable[[CallContext], Awaitable[Json]]
Post = Callable[[Service, Json], Work]  # It reads the body, perhaps on another thread, and returns the rest of the job.


def version() -> str:
    try:
        return metadata.version("oarlock")
    except metadata.PackageNotFoundError:  # Run from a checkout.
        return "unknown"


def list_models(service: Service, call: CallContext, anthropic: bool) -> Json:
    names = [service.model.name, *sorted(service.fleet.adapters.named)]
    models = {"data": [describe_model(service, call, anthropic, name) for name in names]}
    return models | (
        {"has_more": False, "first_id": names[0], "last_id": names[-1]} if anthropic else {"object": "list"}
    )


def describe_model(service: Service, call: CallContext, anthropic: bool, name: str) -> Json:
    parent = service.model.name if adapter_of(service, name) else None
    shared = {"id": name, "max_model_len": _context(service, call)}
    if not anthropic:
        return shared | {"object": "model", "created": _STARTED, "owned_by": "oarlock", "parent": parent}
    created = datetime.fromtimestamp(_STARTED, UTC)
    own = {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
    return shared | own | {"max_input_tokens": _context(service, call)}


def _context(service: Service, call: CallContext) -> int:
    return min(service.model.context, call.capacity)


def _tokenize(service: Service, fields: Json) -> Work:
    """It takes a body of either kind of completion, so that the ids are that call's."""
    named = typed("return_token_strs", fields.pop("return_token_strs", None) or False, bool)
    exchange = (TextCompletion if fields.get("messages") is None else ChatCompletion)(service, fields)
    if len(exchange.requests) > 1:
        raise InvalidArgument("prompt must be one text")

    async def work(call: CallContext) -> Json:
        tokens = await service.tokenize(call, exchange.requests[0])
        names = await asyncio.to_thread(lambda: list(map(exchange.tokens.name, tokens))) if named else None
        return {"count": len(tokens), "max_model_len": _context(service, call), "tokens": tokens, "token_strs": names}

    return work


def _counter(kind: type[Exchange], **extra: str) -> Post:
    def read(service: Service, fields: Json) -> Work:
        [request] = kind(service, fields).requests

        async def work(call: CallContext) -> Json:
            return {"input_tokens": len(await service.tokenize(call, request)), **extra}

        return work

    return read


class _Detokenize(Body):
    tokens: list[int]
    model: str = ""


def _detokenize(service: Service, fields: Json) -> Work:
    body, encoder = _Detokenize.read(fields), service.model.encoder
    adapter_of(service, body.model)
    check_count("tokens", body.tokens, MAX_DETOKENIZED)
    check_token_ids("tokens", body.tokens, service.model.vocab_size)

    async def work(call: CallContext) -> Json:
        assert encoder
        return {"prompt": await asyncio.to_thread(encoder.decode, body.tokens)}

    return work


class _Unload(Body):
    harmless: ClassVar[frozenset[str]] = frozenset(["lora_int_id", "load_inplace"])  # A name in use is always replaced.

    lora_name: str


class _Load(_Unload):
    lora_path: str


def _load_adapter(service: Service, fields: Json) -> Work:
    body = _Load.read(fields)

    async def work(call: CallContext) -> Json:
        await service.load_adapter(body.lora_name, body.lora_path)
        return {"lora_name": body.lora_name, "loaded": True}

    return work


def _unload_adapter(service: Service, fields: Json) -> Work:
    body = _Unload.read(fields)

    async def work(call: CallContext) -> Json:
        service.unload_adapter(body.lora_name)
        return {"lora_name": body.lora_name, "loaded": False}

    return work


POSTS: dict[str, tuple[str, Post]] = {  # With each one's name in the metrics and the log.
    "/tokenize": ("http.Tokenize", _tokenize),
    "/detokenize": ("http.Detokenize", _detokenize),
    "/v1/messages/count_tokens": ("http.CountTokens", _counter(Message)),
    "/v1/responses/input_tokens": ("http.CountTokens", _counter(Response, object="response.input_tokens")),
    "/v1/load_lora_adapter": ("http.LoadAdapter", _load_adapter),
    "/v1/unload_lora_adapter": ("http.UnloadAdapter", _unload_adapter),
}
