"""An HTTP port, on the gRPC port's address and under the same certificates, and what a connection may cost."""

import asyncio
import resource
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from oarlock.api.limits import MAX_OPEN_CALLS
from oarlock.frontends.auth import http_credentials
from oarlock.frontends.http.errors import http_status, openai_error
from oarlock.frontends.listening import cannot_listen, join_address
from oarlock.serving.access import Access, Credentials
from oarlock.serving.errors import CallError

FIRST_REQUEST_SECONDS = 10.0  # For TLS, and then for the first headers.
_IDLE_SECONDS = 75.0  # For later headers. Longer than a load balancer keeps a connection, or it would send 502s.
_UNREAD_MILLISECONDS = 120_000  # For a client to take any of the bytes that wait for it.
_STOP_SECONDS = 1.0

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class _IdleConnections:
    """Those with no request being answered, which anyone can open. The oldest make room for new ones."""

    def __init__(self) -> None:
        _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))  # Often 1,024, and a call takes one.
        self._limit = min(descriptors // 4, MAX_OPEN_CALLS)
        self._connections: dict[web.RequestHandler, None] = {}

    def add(self, connection: web.RequestHandler) -> None:
        self._connections[connection] = None
        if len(self._connections) > self._limit:
            self.discard(oldest := next(iter(self._connections)))
            oldest.force_close()

    def discard(self, connection: web.RequestHandler) -> None:
        self._connections.pop(connection, None)


class _Connection(web.RequestHandler):
    def __init__(self, server: web.Server, idle: _IdleConnections) -> None:
        options: dict[str, Any] = {"keepalive_timeout": _IDLE_SECONDS, "access_log": None, "auto_decompress": False}
        super().__init__(server, loop=asyncio.get_running_loop(), **options)
        self._idle = idle

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._first_deadline = asyncio.get_running_loop().call_later(FIRST_REQUEST_SECONDS, self.force_close)
        self._idle.add(self)

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._stop_waiting()

    def log_exception(self, *args: Any, **options: Any) -> None:
        if not isinstance(options.get("exc_info"), HttpProcessingError):  # It quotes the bad line, maybe with a key.
            super().log_exception(*args, **options)

    async def answer(self, handler: Handler, request: web.BaseRequest) -> web.StreamResponse:
        self._stop_waiting()
        try:
            return await handler(request)
        finally:
            if self.transport:
                self._idle.add(self)

    def _stop_waiting(self) -> None:
        self._first_deadline.cancel()
        self._idle.discard(self)


def guarded(path: str, identify: Callable[[Credentials], object], answer: Handler) -> Handler:
    """For a port with one page."""

    async def handler(request: web.BaseRequest) -> web.StreamResponse:
        try:
            identify(http_credentials(request))
        except CallError as error:
            return web.json_response(openai_error(error), status=http_status(error))
        return await answer(request) if request.path == path else web.Response(status=404)

    return handler


@asynccontextmanager
async def open_http(host: str, port: int, access: Access, handler: Handler) -> AsyncIterator[str]:
    """Yields the port's URL. `handler` checks the key, and is cancelled when its caller leaves."""

    async def answer(request: web.BaseRequest) -> web.StreamResponse:
        assert isinstance(request.protocol, _Connection)
        return await request.protocol.answer(handler, request)

    server, idle = web.Server(answer, handler_cancellation=True), _IdleConnections()
    try:
        listener = await asyncio.get_running_loop().create_server(
            lambda: _Connection(server, idle),
            host.strip("[]"),
            port,
            backlog=MAX_OPEN_CALLS,
            ssl=access.tls,
            ssl_handshake_timeout=FIRST_REQUEST_SECONDS if access.tls else None,
        )
    except OSError as error:
        raise cannot_listen(host, port) from error
    try:
        for each in listener.sockets:  # Connections inherit it.
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
        yield f"{'https' if access.tls else 'http'}://{join_address(host, listener.sockets[0].getsockname()[1])}"
    finally:
        listener.close()
        server.pre_shutdown()
        await server.shutdown(_STOP_SECONDS)
