"""Opening ports."""

import errno
import socket

import grpc

from oarlock.api.limits import MAX_OPEN_CALLS, MESSAGE_SIZE_OPTIONS
from oarlock.core.errors import StartupError

_OPTIONS = [
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or a second server would quietly share the port.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),  # Finds clients that vanished, and so frees their requests.
    ("grpc.server.max_pending_requests", 2 * MAX_OPEN_CALLS),  # By default, part of a burst over 1,000 is cancelled.
    ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_OPEN_CALLS),
]


def bind_grpc(host: str, port: int, credentials: grpc.ServerCredentials | None) -> tuple[grpc.aio.Server, str]:
    """A server that has yet to be started, and its HOST:PORT."""
    if _is_taken(host, port):
        raise cannot_listen(host, port)
    server, address = grpc.aio.server(options=_OPTIONS), join_address(host, port)
    try:
        bound = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError as error:
        raise cannot_listen(host, port) from error
    return server, join_address(host, bound)


def _is_taken(host: str, port: int) -> bool:
    """gRPC is content to get any one of a name's addresses, while another server answers on the rest."""
    try:
        for family, *_, address in socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM):
            socket.create_server(address, family=family).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def cannot_listen(host: str, port: int) -> StartupError:
    address = join_address(host, port)
    return StartupError(f"cannot listen on {address}: the port is taken, or the host is not this machine")
