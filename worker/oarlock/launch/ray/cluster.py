"""Starts or joins Ray. Whatever is started here needs a token and contacts nothing outside its cluster.

Call one of these functions once, and on the main thread: Ray's processes die with the thread that started them.
"""

import logging
import os
import secrets
import site
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from oarlock.core.errors import StartupError
from oarlock.core.settings import LOOPBACK
from oarlock.core.temporary import check_temporary_room
from oarlock.launch.ray.reaper import reaper

TOKEN_FILE = Path.home() / ".ray" / "auth_token"  # Where Ray itself looks.

_RANK_ENVIRONMENT = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}  # NCCL needs to see a rank's peers.
_CLIENT_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or `uv run` makes Ray copy the working folder.
}
_NODE_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # Or Ray kills a rank when the host's memory is 95% used, by anyone.
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Despite its name, this works on Linux too.
# Or a process exits a minute after Ray's head does, though a replica that is up has no use for the head.
_OUTLIVE_HEAD = {"RAY_gcs_rpc_server_reconnect_timeout_s": str((2**31 - 1) // 1000)}
_OBJECT_STORE_BYTES = 100 << 20
_REACH_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Cluster:
    host: str  # This process's address in it.
    scratch: Path | None  # A private folder that every rank sees. Only an embedded cluster has one.


@contextmanager
def embedded_ray(workers: int) -> Iterator[Cluster]:
    """A cluster of this process's own, on loopback. `workers` processes start ahead of need."""

    def start(folder: Path) -> Callable[[], None]:
        import ray

        ray.init(
            address="local",
            num_cpus=workers,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.WARNING,
            _node_ip_address=LOOPBACK,
            _temp_dir=str(folder),
        )
        shutdown: Callable[[], None] = ray.shutdown
        return shutdown

    with _own_node(_LOOPBACK_ONLY | _OUTLIVE_HEAD | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}, start) as home:
        yield Cluster(LOOPBACK, home)


@contextmanager
def joined_ray(address: str) -> Iterator[Cluster]:
    """A cluster that is already running, and that this host belongs to."""
    # Ray would swap a loopback address for the host's outer one, where a head on loopback does not listen.
    environment = dict(_LOOPBACK_ONLY) if address != "auto" and _reach(address) == LOOPBACK else {}
    if token := find_token():
        environment |= {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token"), "RAY_AUTH_TOKEN": token}
    _configure(environment | _OUTLIVE_HEAD)
    import ray

    with _explained(f"cannot join the Ray cluster at {address}"):
        ray.init(address, logging_level=logging.WARNING, runtime_env={"env_vars": _RANK_ENVIRONMENT})
    try:
        yield Cluster(ray.util.get_node_ip_address(), None)
    finally:
        ray.shutdown()


@contextmanager
def cluster_host(
    address: str, port: int, head: str | None, cpus: int | None, token: str
) -> Iterator[Callable[[], bool]]:
    """Starts a cluster, or with `head` joins one. Yields a function that says whether Ray still runs here."""
    if head:
        _reach(head)
    nodes = []

    def start(folder: Path) -> Callable[[], None]:
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        # `ray start` would also open a client port and post a usage report.
        parameters = RayParams(
            node_ip_address=address,
            gcs_address=head,
            gcs_server_port=None if head else port,
            num_cpus=cpus,
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            temp_dir=str(folder),
        )
        with _explained(f"cannot join the Ray cluster at {head}" if head else f"cannot start Ray on {address}:{port}"):
            nodes.append(node := Node(parameters, head=not head, shutdown_at_exit=False))
        return lambda: node.kill_all_processes(check_alive=False, allow_graceful=True)

    with _own_node({"RAY_AUTH_TOKEN": token} | (_LOOPBACK_ONLY if address == LOOPBACK else {}), start):
        yield nodes[0].remaining_processes_alive


def find_token() -> str | None:
    """Looks where Ray does, in the same order."""
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    if not named and not TOKEN_FILE.exists():
        return None
    try:
        return Path(named or TOKEN_FILE).read_text("utf-8-sig").strip() or None
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read Ray's token: {error}") from error


def _reach(address: str) -> str:
    """Returns the head's IP address. Ray itself would try one that does not answer for minutes."""
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal() and int(port) < 1 << 16):
        raise StartupError(f"the Ray address {address} is not HOST:PORT")
    with (
        _explained(f"cannot reach Ray's head at {address}"),
        socket.create_connection((host, int(port)), _REACH_SECONDS) as connection,
    ):
        return str(connection.getpeername()[0])


def _configure(environment: dict[str, str]) -> None:
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its settings were made, and would listen on every interface")
    os.environ.update(_CLIENT_ENVIRONMENT | environment)


@contextmanager
def _own_node(environment: dict[str, str], start: Callable[[Path], Callable[[], None]]) -> Iterator[Path]:
    """`start` takes a folder for Ray's files, and returns a function that stops Ray. Yields a private folder."""
    _configure(_NODE_ENVIRONMENT | _RANK_ENVIRONMENT | environment)
    from ray._private.node import Node

    with reaper() as (home, stop_marking):
        # Even with no dashboard, Ray starts a process that asks cloud metadata addresses where it is running. Do not
        # start it, and leave in Ray's home the file that would answer its question first.
        Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
        Node.start_monitor = lambda _: None  # type: ignore[method-assign]  # The autoscaler has no work.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        with _moved_home(home):
            try:
                stop = start(home / "ray")  # Ray opens this folder to every user; the one above stays shut.
            except Exception:
                check_temporary_room()  # Ray's own errors do not name this cause.
                raise
        try:
            stop_marking()
            yield home
        finally:
            stop()


@contextmanager
def _moved_home(home: Path) -> Iterator[None]:
    """For the processes started meanwhile, which must still find packages installed with --user."""
    own_home = str(Path.home())
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    try:
        yield
    finally:
        os.environ["HOME"] = own_home


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Ray raises many kinds, plain Exception among them.
        raise StartupError(f"{what}: {' '.join(str(error).split())}") from error
