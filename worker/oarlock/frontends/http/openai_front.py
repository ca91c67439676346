"""The OpenAI port's routes. They lead to the gateway, whose own port and admin routes no caller sees."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import ClientError, ClientSession, web

from oarlock.api import generation_pb2 as pb
from oarlock.api.limits import MAX_CHOICES
from oarlock.frontends.http.openai_constraints import read_structured_outputs
from oarlock.frontends.http.passes import Pass, Passes
from oarlock.frontends.http.server import Route, error_response
from oarlock.serving.access import Caller
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.fleet.adapters import Adapters
from oarlock.serving.text.tokenizer import TextEncoder

_TEMPLATED = ("messages", "tools", "functions", "chat_template_kwargs")


class _Part(msgspec.Struct):
    type: str


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None


class _Body(msgspec.Struct):
    """What we read of a request. The gateway checks the rest."""

    model: str = ""
    messages: list[_Message] = []
    prompt: str | list[msgspec.Raw] = ""
    chat_template: str | None = None
    priority: int | None = None
    cache_salt: str | None = None
    logit_bias: dict[int, float] | None = None
    min_tokens: int | None = None


class OpenAiFront:
    def __init__(
        self, gateway: ClientSession, passes: Passes, model_name: str, encoder: TextEncoder, adapters: Adapters
    ) -> None:
        self._gateway = gateway
        self._passes = passes
        self._model_name = model_name
        self._encoder = encoder
        self._adapters = adapters

    @property
    def routes(self) -> list[Route]:
        generating = [("POST", path, self._generate) for path in ("/v1/chat/completions", "/v1/completions")]
        return [*generating, ("GET", "/v1/models", self._list_models)]

    async def _list_models(self, request: web.Request, caller: Caller) -> web.Response:
        names = [self._model_name, *sorted(self._adapters.named)]
        models = [{"id": name, "object": "model", "created": 0, "owned_by": "oarlock"} for name in names]
        return web.json_response({"object": "list", "data": models})

    async def _generate(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        data = await request.read()
        try:
            fields: dict[str, Any] = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
            extras = self._read_extras(msgspec.json.decode(data, type=_Body), request.headers.get("x-request-id"))
            extras.MergeFrom(read_structured_outputs(fields, chat="/chat/" in request.path))
            await asyncio.to_thread(self._hide_special_tokens, fields)
        except (ValueError, RecursionError, InvalidArgument) as error:
            return error_response(400, str(error))
        if extras.adapter:
            fields["model"] = self._model_name
        with self._passes.issue(Pass(caller, extras)) as fields["rid"]:
            return await self._relay(request, msgspec.json.encode(fields))

    def _read_extras(self, body: _Body, request_id: str | None) -> pb.GenerateRequest:
        if body.chat_template:
            raise ValueError("chat_template cannot come from a request")
        if body.min_tokens:  # The gateway would drop it.
            raise ValueError("min_tokens is not supported")
        if isinstance(body.prompt, list) and len(body.prompt) > MAX_CHOICES:
            raise ValueError(f"prompt has {len(body.prompt)} entries; the limit is {MAX_CHOICES}")
        parts = (part for message in body.messages if isinstance(message.content, list) for part in message.content)
        if any(part.type != "text" for part in parts):  # The gateway would fetch their URLs.
            raise ValueError("messages may hold only text")
        return pb.GenerateRequest(
            adapter=body.model if body.model in self._adapters.named else None,
            priority=body.priority,
            cache_salt=body.cache_salt,
            logit_bias=body.logit_bias,
            request_id=request_id,
        )

    def _hide_special_tokens(self, fields: dict[str, Any]) -> None:
        for name in fields.keys() & _TEMPLATED:
            unescaped = msgspec.json.encode(msgspec.json.decode(fields[name])).decode()
            fields[name] = msgspec.Raw(self._encoder.as_text(unescaped))

    async def _relay(self, request: web.Request, body: bytes) -> web.StreamResponse:
        try:
            reply = await self._gateway.post(request.path, data=body, headers={"content-type": "application/json"})
        except ClientError:
            return error_response(503, "the gateway does not answer")
        async with reply:
            response = web.StreamResponse(status=reply.status, headers={"content-type": reply.content_type})
            with suppress(ConnectionResetError):  # The caller has left.
                await response.prepare(request)
                async for piece in reply.content.iter_any():
                    await response.write(piece)
        return response
