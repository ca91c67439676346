"""The gRPC server in front of the replicas."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from oarlock.api.generation_pb2_grpc import add_GenerationServicer_to_server
from oarlock.api.limits import MAX_OPEN_CALLS, MESSAGE_SIZE_OPTIONS
from oarlock.core.errors import StartupError
from oarlock.driver.errors import CallError
from oarlock.driver.fleet import SERVICE_NAME, Fleet
from oarlock.driver.intake import Intake
from oarlock.driver.model import ServedModel
from oarlock.driver.service import GenerationService

_DRAIN_POLL_SECONDS = 0.05
_STOP_SECONDS = 1.0  # For the last statuses to reach their clients.
_OPTIONS = [
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or a second server would quietly share the port.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),  # Finds clients that vanished, and so frees their requests.
    ("grpc.server.max_pending_requests", 2 * MAX_OPEN_CALLS),  # By default, part of a burst over 1,000 is cancelled.
    ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_OPEN_CALLS),
]


@dataclass(frozen=True, slots=True)
class Driver:
    address: str  # HOST:PORT
    fleet: Fleet
    service: GenerationService

    async def drain(self, seconds: float) -> None:
        """Refuses new calls, and waits up to `seconds` for the open ones."""
        await self.fleet.refuse_calls()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.service.open_calls:
                    await asyncio.sleep(_DRAIN_POLL_SECONDS)


@asynccontextmanager
async def open_driver(model: ServedModel) -> AsyncIterator[Driver]:
    """Listens at once, and takes calls from when its fleet opens. Leave it after the replicas have been let go."""
    server = grpc.aio.server(options=_OPTIONS)
    address = _bind(server, model.settings.host, model.settings.port)
    fleet, intake = Fleet(model.settings), Intake(model)
    service = GenerationService(model, intake, fleet)
    add_GenerationServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(fleet.health, server)
    reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    await fleet.report_health()
    await server.start()
    try:
        yield Driver(address, fleet, service)
    finally:
        await fleet.refuse_calls()
        fleet.router.fail_waiting(CallError(grpc.StatusCode.UNAVAILABLE, "the model has stopped"))
        await server.stop(_STOP_SECONDS)
        intake.close()


def _bind(server: grpc.aio.Server, host: str, port: int) -> str:
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    try:
        return f"{host}:{server.add_insecure_port(f'{host}:{port}')}"
    except RuntimeError as error:
        message = f"cannot listen on {host}:{port}: the port is taken, or the host is not this machine"
        raise StartupError(message) from error
