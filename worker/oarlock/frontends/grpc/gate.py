"""What every gRPC call passes before its method sees it: the key first, then a bounded read, then parsing.

gRPC reads and parses a unary request before it calls anything of ours. So each method is presented to it as one that
takes a stream, which is the same on the wire, and is read only when we ask.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from oarlock.api import limits
from oarlock.frontends.auth import grpc_credentials
from oarlock.frontends.grpc.calls import admit, refuse
from oarlock.frontends.grpc.parsing import parse_request
from oarlock.serving.access import Caller
from oarlock.serving.errors import CallError, ErrorKind, InvalidArgument, drop_tracebacks
from oarlock.serving.service import Service

_MAX_KEYLESS_BYTES = 4096  # A service's or a file's name.
_CONNECTION_UPLOADS = 2  # Those that end together are copied together, while every stream waits.
_KEYLESS_UPLOADS = 32  # Of one host. Each grpcurl holds one while it runs.

Handler = Any  # gRPC's stubs do not know its asyncio handlers.

# gRPC logs a header that is not UTF-8 whole, and it may hold a key.
logging.getLogger("grpc._cython.cygrpc").addFilter(lambda record: not str(record.msg).startswith("Invalid encoding"))


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._gated: dict[str, Handler] = {}
        self._keyless_streams = 0

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Handler]], details: grpc.HandlerCallDetails
    ) -> Handler:
        if details.method not in self._gated and (handler := await continuation(details)):
            self._gated[details.method] = self._gate(details.method, handler)
        return self._gated.get(details.method)

    def _gate(self, path: str, handler: Handler) -> Handler:
        method = descriptor_pool.Default().FindMethodByName(path[1:].replace("/", "."))
        kind, package = GetMessageClass(method.input_type), method.full_name.partition(".")[0]
        name = method.name if package == "oarlock" else f"{package}.{method.name}"
        keyless = package == "grpc" or method.name == "HealthCheck"  # Health and reflection.
        answer = self._answer_anyone if keyless else self._answer_caller

        async def gated(_: object, context: Any) -> Any:
            try:
                return await answer(name, kind, handler, context)
            except (grpc.aio.AbortError, asyncio.CancelledError) as error:
                drop_tracebacks(error)
                raise

        present = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        return present(gated, None, handler.response_serializer)

    async def _answer_caller(self, name: str, kind: type[Message], handler: Handler, context: Any) -> Any:
        access = self._service.model.access
        with ExitStack() as holding:
            try:
                caller = access.identify(grpc_credentials(context, access))
                turns = (_sender(context.peer()), _CONNECTION_UPLOADS), (caller, limits.MAX_UPLOADS)
                body = await self._read(context, *turns, trusted=True)
                if body is None:
                    raise InvalidArgument("the call has no request")
                holding.enter_context(self._service.uploads.hold(caller, len(body)))
                request = await parse_request(body, kind)
                del body
            except CallError:
                async with admit(self._service, context, name):  # So that it is counted and logged.
                    raise
            return await (handler.unary_unary or handler.unary_stream)(request, context)

    async def _answer_anyone(self, name: str, kind: type[Message], handler: Handler, context: Any) -> Any:
        peer = context.peer()
        turns = (_sender(name, peer), 1), (_sender(name, peer.rpartition(":")[0], "host"), _KEYLESS_UPLOADS)

        async def requests() -> AsyncIterator[Message]:
            while (body := await self._read(context, *turns, trusted=False)) is not None:
                if len(body) > _MAX_KEYLESS_BYTES:
                    self._service.uploads.trim_soon()
                    raise InvalidArgument(f"the request has {len(body)} bytes; the limit is {_MAX_KEYLESS_BYTES}")
                yield await parse_request(body, kind)

        self._keyless_streams += handler.response_streaming
        try:
            if handler.response_streaming and self._keyless_streams > limits.MAX_OPEN_CALLS:
                raise CallError(ErrorKind.RESOURCE_EXHAUSTED, f"{limits.MAX_OPEN_CALLS} such streams are open")
            if not handler.request_streaming:
                return await (handler.unary_unary or handler.unary_stream)(await anext(requests(), kind()), context)
            async for reply in handler.stream_stream(requests(), context):
                await context.write(reply)
        except CallError as error:
            await refuse(context, error)
        finally:
            self._keyless_streams -= handler.response_streaming

    async def _read(self, context: Any, *turns: tuple[Caller, int], trusted: bool) -> bytes | None:
        """Waits for each caller's turn, of so many at once. The last one sets the pace."""
        seconds = limits.UPLOAD_SECONDS if trusted else limits.KEYLESS_UPLOAD_SECONDS
        try:
            async with asyncio.timeout(seconds), AsyncExitStack() as stack:
                senders = [await stack.enter_async_context(self._service.uploads.turn(*turn)) for turn in turns]
                if not isinstance(body := await context.read(), bytes):
                    return None
                for sender in senders if trusted else ():
                    sender.adapt(len(body))
                await senders[-1].pace(len(body))
                return body
        except TimeoutError:
            raise InvalidArgument(f"the request did not arrive within {seconds:g} s") from None


def _sender(*names: str) -> Caller:
    return Caller(b"", hash(names))
