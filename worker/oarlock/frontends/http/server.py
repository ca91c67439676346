"""An HTTP port, on the gRPC port's address and behind the same keys and certificates."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

from aiohttp import web

from oarlock.api.limits import MAX_MESSAGE_BYTES
from oarlock.frontends.auth import http_credentials
from oarlock.frontends.listening import cannot_listen, join_address
from oarlock.serving.access import Access, Caller
from oarlock.serving.errors import CallError

_STOP_SECONDS = 1.0

Handler = Callable[[web.Request, Caller], Awaitable[web.StreamResponse]]
Route = tuple[str, str, Handler]  # With its method and path.


def error_response(status: int, message: str) -> web.Response:
    """In the shape that OpenAI's clients read."""
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


@asynccontextmanager
async def open_http(host: str, port: int, access: Access, routes: Iterable[Route]) -> AsyncIterator[str]:
    """Yields the port's URL."""

    def guard(handler: Handler) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def guarded(request: web.Request) -> web.StreamResponse:
            try:
                caller = access.identify(http_credentials(request))
            except CallError as error:
                return error_response(401, str(error))
            return await handler(request, caller)

        return guarded

    application = web.Application(client_max_size=MAX_MESSAGE_BYTES)
    application.add_routes(web.route(method, path, guard(handler)) for method, path, handler in routes)
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=_STOP_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host.strip("[]"), port, ssl_context=access.tls).start()
        except OSError as error:
            raise cannot_listen(host, port) from error
        yield f"{'https' if access.tls else 'http'}://{join_address(host, runner.addresses[0][1])}"
    finally:
        await runner.cleanup()
