"""Opening ports."""

import errno
import resource
import socket
from typing import Any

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
    ("grpc.http2.bdp_probe", 0),  # Or a caller could send megabytes of each request before we ask for it.
    ("grpc.max_connection_idle_ms", 300_000),  # With no call open. A client connects again by itself.
]
HANDSHAKE_SECONDS = 10


def bind_grpc(
    host: str, port: int, credentials: grpc.ServerCredentials | None, gate: Any
) -> tuple[grpc.aio.Server, str]:
    """A server that has yet to be started, and its HOST:PORT. `gate` intercepts every call."""
    check_ports(host, [port])
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    options = [
        *_OPTIONS,
        ("grpc.server_handshake_timeout_ms", 1000 * HANDSHAKE_SECONDS),
        ("grpc.max_allowed_incoming_connections", min(descriptors // 2, 2**30)),  # A rebuild needs some too.
    ]
    server, address = grpc.aio.server(options=options, interceptors=[gate]), join_address(host, port)
    try:
        bound = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError as error:
        raise cannot_listen(host, port) from error
    return server, join_address(host, bound)


def check_ports(host: str, ports: list[int | None]) -> None:
    """gRPC is content to get any one of a name's addresses, while another server answers on the rest."""
    for port in ports:
        if port is not None and ((port and ports.count(port) > 1) or not _can_listen(host, port)):
            raise cannot_listen(host, port)


def _can_listen(host: str, port: int) -> bool:
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    failures = []
    for family, *_, address in addresses:
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            failures.append(error.errno)
    # gRPC takes :: to mean every address, with or without IPv6.
    return errno.EADDRINUSE not in failures and (len(failures) < len(addresses) or host.strip("[]") == "::")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def cannot_listen(host: str, port: int) -> StartupError:
    address = join_address(host, port)
    return StartupError(f"cannot listen on {address}: the port is taken, or the host is not this machine")
