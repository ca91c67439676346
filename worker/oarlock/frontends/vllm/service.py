"""The methods of vllm.grpc.engine.VllmEngine. Those not named here answer UNIMPLEMENTED."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass
from smg_grpc_proto import vllm_engine_pb2 as vllm

from oarlock.core.plan import PAGE_TOKENS
from oarlock.frontends.grpc.calls import admit, authenticate
from oarlock.frontends.vllm.messages import Responses, model_info, read_request
from oarlock.frontends.vllm.tokenizer_files import archive_chunks, pack_tokenizer
from oarlock.serving.errors import CallError, ErrorKind
from oarlock.serving.requests.generation import Generation
from oarlock.serving.service import Service

_SERVICE = vllm.DESCRIPTOR.services_by_name["VllmEngine"]
SERVICE_NAME: str = _SERVICE.full_name


class VllmService:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._model = service.model
        self._fleet = service.fleet
        self._began = time.monotonic()
        self._open: dict[tuple[bytes, str], set[Generation]] = {}  # By tenant and id, so none aborts another's.
        self._archive: asyncio.Task[bytes] | None = None

    def add_to(self, server: grpc.aio.Server) -> None:
        """Not through the generated base class, which logs a traceback whenever a gateway polls a missing method."""
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for method in _SERVICE.methods:
            if answer := getattr(self, method.name, None):
                kind = (
                    grpc.unary_stream_rpc_method_handler
                    if method.server_streaming
                    else grpc.unary_unary_rpc_method_handler
                )
                request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
                handlers[method.name] = kind(answer, request.FromString, reply.SerializeToString)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])

    async def Generate(self, request: Any, context: Any) -> None:
        async with (
            admit(self._service, context, "vllm.Generate", request.request_id) as call,
            self._service.generate(call, read_request(request)) as generation,
        ):
            responses = Responses(request.stream)
            with self._abortable(call.caller.tenant, request.request_id, generation):
                async for event in generation:
                    for response in responses.of(event):
                        await context.write(response)

    async def Abort(self, request: Any, context: Any) -> Any:
        caller = await authenticate(self._service, context)
        for request_id in request.request_ids:
            for generation in self._open.get((caller.tenant, request_id), ()):
                generation.abort()
        return vllm.AbortResponse()

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        return vllm.HealthCheckResponse(healthy=self._fleet.serving)

    async def GetModelInfo(self, request: Any, context: Any) -> Any:
        async with admit(self._service, context, "vllm.GetModelInfo") as call:
            return model_info(self._model, call.capacity)

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        async with admit(self._service, context, "vllm.GetServerInfo"):
            settings = self._model.settings
            return vllm.GetServerInfoResponse(
                active_requests=sum(len(replica.requests) for replica in self._fleet.router.replicas),
                uptime_seconds=time.monotonic() - self._began,
                server_type="oarlock",
                block_size=PAGE_TOKENS,
                max_num_seqs=settings.max_streams * settings.replicas,
            )

    async def GetTokenizer(self, request: Any, context: Any) -> None:
        async with admit(self._service, context, "vllm.GetTokenizer"):
            if not self._model.encoder:
                raise CallError(ErrorKind.FAILED_PRECONDITION, "this model has no tokenizer")
            self._archive = self._archive or asyncio.create_task(asyncio.to_thread(pack_tokenizer, self._model))
            for chunk in archive_chunks(await asyncio.shield(self._archive)):
                await context.write(chunk)

    @contextmanager
    def _abortable(self, tenant: bytes, request_id: str, generation: Generation) -> Iterator[None]:
        generations = self._open.setdefault((tenant, request_id), set())
        generations.add(generation)
        try:
            yield
        finally:
            generations.remove(generation)
            if not generations:
                del self._open[tenant, request_id]
