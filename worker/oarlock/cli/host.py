import argparse
import logging
import secrets
import signal
import socket
import time
from contextlib import suppress

from oarlock.core.errors import OarlockError, StartupError
from oarlock.launch.ray.cluster import TOKEN_FILE, cluster_host, find_token

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    roles = parser.add_subparsers(required=True, dest="role")
    head = roles.add_parser("head", help="start a cluster")
    head.add_argument("--port", type=int, default=6379, help="where other hosts join (default: %(default)s)")
    head.set_defaults(head=None)
    worker = roles.add_parser("worker", help="join a cluster")
    worker.add_argument("--head", required=True, metavar="HOST:PORT", help="what the head printed")
    worker.set_defaults(port=0)
    for role in (head, worker):
        role.add_argument("--address", required=True, help="this host's IPv4 address on the cluster's private network")
        role.add_argument("--cpus", type=int, help="how many CPU ranks this host takes; by default one a core")


def run(args: argparse.Namespace) -> int:
    address = _own_address(args.address, args.port)
    token = find_token() or (None if args.head else _make_token())
    if not token:
        raise StartupError(f"no token: copy the head's {TOKEN_FILE} here, or set RAY_AUTH_TOKEN_PATH")
    with suppress(KeyboardInterrupt), cluster_host(address, args.port, args.head, args.cpus, token) as is_running:
        for ending in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ending, signal.default_int_handler)
        print(f"{address} is in the cluster at {args.head or f'{address}:{args.port}'}", flush=True)
        while is_running():
            time.sleep(_POLL_SECONDS)
        raise OarlockError("one of Ray's processes has ended, as they do when the head is gone")
    return 0


def _own_address(host: str, port: int) -> str:
    try:
        with socket.create_server((host, port)) as probe:
            address: str = probe.getsockname()[0]
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot listen on {host}:{port}: {error}") from error
    if address == "0.0.0.0":
        raise StartupError("--address must be one address of this host, at which the others can reach it")
    return address


def _make_token() -> str:
    TOKEN_FILE.parent.mkdir(mode=0o700, exist_ok=True)
    TOKEN_FILE.touch(mode=0o600)
    TOKEN_FILE.write_text(token := secrets.token_hex(32))
    log.info("Wrote a new token to %s. Copy that file to every host", TOKEN_FILE)
    return token
