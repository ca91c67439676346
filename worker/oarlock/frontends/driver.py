"""Opens the ports in front of one Service."""

import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from oarlock.frontends.grpc.gate import Gate
from oarlock.frontends.grpc.server import add_services, server_credentials
from oarlock.frontends.listening import bind_grpc
from oarlock.serving.model import ServedModel
from oarlock.serving.service import Service

log = logging.getLogger(__name__)

_STOP_SECONDS = 1.0  # For the last statuses to reach their clients.


@dataclass(frozen=True, slots=True)
class Driver:
    address: str  # HOST:PORT
    metrics_url: str | None
    http_url: str | None  # Of --openai-port, without /v1.
    service: Service


@asynccontextmanager
async def open_driver(model: ServedModel) -> AsyncIterator[Driver]:
    """Listens at once, and takes calls from when its fleet opens. Leave it after the replicas have been let go."""
    settings = model.settings
    service = Service(model)
    server, address = bind_grpc(settings.host, settings.port, server_credentials(model.access), Gate(service))
    model.access.warn_of_clear_keys()
    if model.chat and model.chat.template:
        model.chat.announce()
    add_services(server, service)
    await service.fleet.report_health()
    await server.start()
    async with AsyncExitStack() as ports:
        try:
            metrics_url = http_url = None
            if settings.metrics_port is not None:
                metrics_url = await ports.enter_async_context(_open_metrics(service, settings.metrics_port))
                log.info("Metrics are at %s/metrics", metrics_url)
            if settings.openai_port is not None:
                http_url = await ports.enter_async_context(_open_apis(service, settings.openai_port))
            yield Driver(address, metrics_url, http_url, service)
        finally:
            await service.stop()
            await server.stop(_STOP_SECONDS)
            service.close()


def _open_metrics(service: Service, port: int) -> AbstractAsyncContextManager[str]:
    from oarlock.frontends.http.server import guarded, open_http  # These imports would lengthen every start.
    from oarlock.frontends.metrics import Metrics

    model, metrics = service.model, Metrics(service.fleet)
    service.admission.observer = metrics.observe
    identify = partial(model.access.identify, metrics=True)
    return open_http(model.settings.host, port, model.access, guarded("/metrics", identify, metrics.answer))


def _open_apis(service: Service, port: int) -> AbstractAsyncContextManager[str]:
    from oarlock.frontends.http.routes import Routes
    from oarlock.frontends.http.server import open_http

    return open_http(service.model.settings.host, port, service.model.access, Routes(service).answer)
