"""The gRPC server in front of the replicas."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from oarlock.api.generation_pb2_grpc import add_GenerationServicer_to_server
from oarlock.frontends.grpc.service import GenerationService
from oarlock.frontends.listening import bind_grpc
from oarlock.serving.errors import CallError
from oarlock.serving.fleet.fleet import SERVICE_NAME, Fleet
from oarlock.serving.model import ServedModel
from oarlock.serving.requests.admission import Gate
from oarlock.serving.requests.intake import Intake

log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.05
_STOP_SECONDS = 1.0  # For the last statuses to reach their clients.


@dataclass(frozen=True, slots=True)
class Driver:
    address: str  # HOST:PORT
    metrics_url: str | None
    fleet: Fleet
    gate: Gate
    service: GenerationService

    async def drain(self, seconds: float) -> None:
        """Refuses new calls, and waits up to `seconds` for the open ones."""
        await self.fleet.refuse_calls()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.gate.open_calls:
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)


@asynccontextmanager
async def open_driver(model: ServedModel) -> AsyncIterator[Driver]:
    """Listens at once, and takes calls from when its fleet opens. Leave it after the replicas have been let go."""
    settings = model.settings
    server, address = bind_grpc(settings.host, settings.port, model.access.grpc_credentials())
    model.access.warn_of_clear_keys()
    fleet, intake = Fleet(settings), Intake(model)
    gate = Gate(settings, model.access, fleet)
    service = GenerationService(model, intake, fleet, gate)
    add_GenerationServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(fleet.health, server)
    names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    if find_spec("smg_grpc_proto"):  # Our own service does without vLLM's stubs.
        from oarlock.frontends.vllm import service as vllm

        vllm.VllmService(model, fleet, gate, service).add_to(server)
        names.append(vllm.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    await fleet.report_health()
    await server.start()
    async with AsyncExitStack() as ports:
        try:
            metrics_url = None
            if settings.metrics_port is not None:
                metrics_url = await ports.enter_async_context(_open_metrics(model, settings.metrics_port, fleet, gate))
                log.info("Metrics are at %s/metrics", metrics_url)
            yield Driver(address, metrics_url, fleet, gate, service)
        finally:
            await fleet.refuse_calls()
            fleet.router.fail_waiting(CallError(grpc.StatusCode.UNAVAILABLE, "the model has stopped"))
            await server.stop(_STOP_SECONDS)
            intake.close()


def _open_metrics(model: ServedModel, port: int, fleet: Fleet, gate: Gate) -> AbstractAsyncContextManager[str]:
    from oarlock.frontends.http.server import open_http  # These imports would lengthen every start.
    from oarlock.frontends.metrics import Metrics

    metrics = Metrics(fleet)
    gate.observer = metrics.observe
    return open_http(model.settings.host, port, model.access, [("GET", "/metrics", metrics.answer)])
