"""What the gRPC port serves, and under which certificates."""

from importlib.util import find_spec

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from oarlock.api.generation_pb2_grpc import add_GenerationServicer_to_server
from oarlock.frontends.grpc.service import SERVICE_NAME, GenerationService
from oarlock.serving.access import Access
from oarlock.serving.service import Service

_LIVENESS = "liveness"  # A name in the health service, which serves for as long as the driver answers.


def server_credentials(access: Access) -> grpc.ServerCredentials | None:
    if not (in_use := access.certificates):
        return None

    def configuration() -> grpc.ServerCertificateConfiguration:
        assert in_use
        return grpc.ssl_server_certificate_configuration([(in_use.key, in_use.chain)], in_use.client_authority)

    def reloaded() -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake."""
        nonlocal in_use
        earlier, in_use = in_use, access.certificates
        return None if in_use is earlier else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), reloaded, bool(in_use.client_authority))  # type: ignore[arg-type]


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
        await servicer.set(_LIVENESS, HealthCheckResponse.SERVING)
        for name in (health.OVERALL_HEALTH, SERVICE_NAME):
            await servicer.set(name, HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING)

    service.fleet.health_listeners.append(report)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
