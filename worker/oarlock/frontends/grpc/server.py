"""What the gRPC port serves, and under which certificates."""

from importlib.util import find_spec

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from oarlock.api.generation_pb2_grpc import add_GenerationServicer_to_server
from oarlock.core.files import read_pem
from oarlock.core.settings import Settings
from oarlock.frontends.grpc.service import SERVICE_NAME, GenerationService
from oarlock.serving.service import Service


def server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    cert, key, authority = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert and key):
        return None
    roots = read_pem(authority) if authority else None
    return grpc.ssl_server_credentials([(read_pem(key), read_pem(cert))], roots, bool(roots))


def add_services(server: grpc.aio.Server, service: Service) -> None:
    add_GenerationServicer_to_server(GenerationService(service), server)
    _add_health(server, service)
    names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    if find_spec("smg_grpc_proto"):  # Our own service does without vLLM's stubs.
        from oarlock.frontends.vllm import service as vllm

        vllm.VllmService(service).add_to(server)
        names.append(vllm.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)


def _add_health(server: grpc.aio.Server, service: Service) -> None:
    servicer = health.aio.HealthServicer()

    async def report(serving: bool) -> None:
        for name in (health.OVERALL_HEALTH, SERVICE_NAME):
            await servicer.set(name, HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING)

    service.fleet.health_listeners.append(report)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
