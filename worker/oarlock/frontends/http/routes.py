"""What --openai-port serves. Every route but /health is a call, with a key, a count in the metrics and a log record."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web

from oarlock.api.limits import MAX_ID_CHARACTERS
from oarlock.frontends.auth import http_credentials
from oarlock.frontends.http import utilities
from oarlock.frontends.http.apis import EXCHANGES
from oarlock.frontends.http.apis.exchange import Exchange, Json
from oarlock.frontends.http.body import check_size, parse_object, receive
from oarlock.frontends.http.cors import Cors
from oarlock.frontends.http.errors import HttpError, anthropic_error, explained, http_status, openai_error
from oarlock.serving.errors import CallError, drop_tracebacks
from oarlock.serving.requests.admission import CallContext
from oarlock.serving.service import Service

_LARGE_BODY_BYTES = 1 << 18
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_MODEL_PATH = "/v1/models/"

_Read = TypeVar("_Read")


class _Reply:
    """How one request is answered: with a body or a stream, and in whose words if it fails."""

    def __init__(self, request: web.BaseRequest, headers: dict[str, str]) -> None:
        self.request = request
        self.anthropic = request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        self.held = ExitStack()  # Until the call ends.
        self._headers = headers
        self._stream: tuple[web.StreamResponse, Exchange] | None = None

    def json(self, body: Json | bytes, status: int = 200) -> web.Response:
        data = body if isinstance(body, bytes) else msgspec.json.encode(body)
        return web.Response(body=data, status=status, headers=self._headers, content_type="application/json")

    async def stream(self, exchange: Exchange, call: CallContext) -> web.StreamResponse:
        """The status waits for the first event, so that a constraint that does not compile is still a 400."""
        response = web.StreamResponse(headers=self._headers | _STREAM_HEADERS)
        async with exchange.events(call) as events:
            async for event in events:
                if not self._stream:
                    self._stream = response, exchange
                    await response.prepare(self.request)
                if data := await exchange.chunk(event):
                    await response.write(data)
        await response.write_eof(b"".join(exchange.ending(None)))
        return response

    async def fail(self, error: CallError) -> web.StreamResponse:
        if not self._stream:
            return self.json((anthropic_error if self.anthropic else openai_error)(error), http_status(error))
        response, exchange = self._stream
        with suppress(ConnectionError):
            await response.write_eof(b"".join(exchange.ending(error)))
        return response


_Answer = Callable[[_Reply, CallContext], Awaitable[web.StreamResponse]]


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._cors = Cors(service.model.settings.cors_origin)
        self._large_bodies = asyncio.Lock()  # One at a time, or together they would starve the loop of the GIL.
        self._routes: dict[str, tuple[str, str, _Answer]] = {  # Each path's verb, name and answer.
            **{path: ("POST", kind.method, partial(self._generate, kind)) for path, kind in EXCHANGES.items()},
            **{path: ("POST", name, partial(self._post, work)) for path, (name, work) in utilities.POSTS.items()},
            "/v1/models": ("GET", "http.Models", self._list_models),
            _MODEL_PATH: ("GET", "http.Models", self._describe_model),
            "/version": ("GET", "http.Version", self._version),
        }

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if preflight := self._cors.preflight(request):
            return preflight
        request_id = request.headers.get("x-request-id") or secrets.token_hex(8)
        headers = self._cors.headers(request)
        if request_id.isascii() and len(request_id) <= MAX_ID_CHARACTERS:
            headers |= {"x-request-id": request_id, "request-id": request_id}
        reply, path = _Reply(request, headers), request.path.removesuffix("/")
        if path == "/health":
            return web.Response(status=200 if self._service.fleet.serving else 503, headers=headers)
        verb, name, answer = self._routes.get(_MODEL_PATH if path.startswith(_MODEL_PATH) else path, _UNKNOWN)
        try:
            with self._service.admit(name, http_credentials(request), request_id) as call, explained(), reply.held:
                if verb not in (request.method, ""):
                    raise HttpError(405, f"{path} takes {verb}")
                self._cors.check(request)
                return await answer(reply, call)
        except CallError as error:
            drop_tracebacks(error)
            return await reply.fail(error)

    async def _read(self, reply: _Reply, call: CallContext, read: Callable[[Json], _Read]) -> _Read:
        request, uploads = reply.request, self._service.uploads
        if (size := request.content_length) is None:
            async with uploads.turn(call.caller):
                data = await receive(request)
            reply.held.enter_context(uploads.hold(call.caller, len(data)))
        else:
            check_size(size)
            reply.held.enter_context(uploads.hold(call.caller, size))
            data = await receive(request)
        if len(data) < _LARGE_BODY_BYTES:
            return read(parse_object(data))
        async with self._large_bodies:
            return await asyncio.to_thread(lambda: read(parse_object(data)))

    async def _generate(self, kind: type[Exchange], reply: _Reply, call: CallContext) -> web.StreamResponse:
        exchange = await self._read(reply, call, partial(kind, self._service))
        return await reply.stream(exchange, call) if exchange.stream else reply.json(await exchange.reply(call))

    async def _post(self, work: utilities.Post, reply: _Reply, call: CallContext) -> web.Response:
        prepared = await self._read(reply, call, partial(work, self._service))
        return reply.json(await prepared(call))

    async def _list_models(self, reply: _Reply, call: CallContext) -> web.Response:
        return reply.json(utilities.list_models(self._service, call, reply.anthropic))

    async def _describe_model(self, reply: _Reply, call: CallContext) -> web.Response:
        name = reply.request.path.removeprefix(_MODEL_PATH)
        return reply.json(utilities.describe_model(self._service, call, reply.anthropic, name))

    async def _version(self, reply: _Reply, call: CallContext) -> web.Response:
        return reply.json({"version": utilities.version()})


async def _unknown(reply: _Reply, call: CallContext) -> web.StreamResponse:
    stored = "; the server stores no responses" if reply.request.path.startswith("/v1/responses/") else ""
    raise HttpError(404, f"{reply.request.method} {reply.request.path} is not served{stored}")


_UNKNOWN: tuple[str, str, _Answer] = "", "http.Unknown", _unknown
