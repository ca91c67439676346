"""The gRPC server around one replica."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from oarlock.api import generation_pb2 as pb
from oarlock.api.generation_pb2_grpc import add_GenerationServicer_to_server
from oarlock.api.limits import MAX_OPEN_CALLS, MESSAGE_SIZE_OPTIONS
from oarlock.comm.channel import ChannelClosed
from oarlock.core.errors import StartupError
from oarlock.core.messages import Progress
from oarlock.driver.intake import Intake
from oarlock.driver.model import ServedModel
from oarlock.driver.replica import Replica
from oarlock.driver.service import GenerationService

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Generation"].full_name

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
    replica: Replica
    serving: asyncio.Event  # Set once the replica is ready and health says so.
    relay: asyncio.Task[None]  # Ends when the replica's channel closes. Cancelling it closes the channel.


@asynccontextmanager
async def open_driver(model: ServedModel, on_progress: Callable[[Progress], None]) -> AsyncIterator[Driver]:
    """Listens at once. Health is SERVING from when the replica is ready until its channel closes."""
    server = grpc.aio.server(options=_OPTIONS)
    address = _bind(server, model.settings.host, model.settings.port)
    replica, intake, status, serving = Replica(), Intake(model), health.aio.HealthServicer(), asyncio.Event()
    add_GenerationServicer_to_server(GenerationService(model, intake, replica), server)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def report(state: int) -> None:
        for name in (health.OVERALL_HEALTH, SERVICE_NAME):
            await status.set(name, state)

    async def relay() -> None:
        try:
            await replica.connect(on_progress)
            await report(HealthCheckResponse.SERVING)
            serving.set()
            await replica.relay()
        except ChannelClosed:
            pass
        finally:
            replica.close()
            await report(HealthCheckResponse.NOT_SERVING)

    await report(HealthCheckResponse.NOT_SERVING)
    await server.start()
    driver = Driver(address, replica, serving, asyncio.create_task(relay()))
    try:
        yield driver
    finally:
        driver.relay.cancel()
        await server.stop(_STOP_SECONDS)
        intake.close()


def _bind(server: grpc.aio.Server, host: str, port: int) -> str:
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    try:
        return f"{host}:{server.add_insecure_port(f'{host}:{port}')}"
    except RuntimeError as error:
        message = f"cannot listen on {host}:{port}: the port is taken, or the host is not this machine"
        raise StartupError(message) from error
