"""A Ray cluster of this process's own: on loopback, behind a token, and contacting nothing outside."""

import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oarlock.launch.reaper import reaper

_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps listeners on loopback on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or `uv run` makes Ray copy the working folder.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # NCCL needs to see a rank's peers.
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # Or Ray kills a rank when the host's memory is 95% used, by anyone.
}


@contextmanager
def embedded_ray(workers: int) -> Iterator[Path]:
    """Yields a private folder that lasts as long as the cluster. `workers` processes start ahead of need.

    Call it once, and on the main thread: Ray's processes die with the thread that started them.
    """
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its settings were made, and would listen on every interface")
    os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray
    from ray._private.node import Node

    home = Path(tempfile.mkdtemp(prefix="oarlock-", dir="/tmp"))  # Ray's socket paths are limited to 107 bytes.
    with reaper(home) as stop_marking:
        # Even with no dashboard, Ray starts a process that asks cloud metadata addresses where it is running. Do not
        # start it, and leave in Ray's home the file that would answer its question first.
        Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with _moved_home(home):
                ray.init(
                    address="local",
                    num_cpus=workers,
                    include_dashboard=False,
                    object_store_memory=100 << 20,
                    logging_level=logging.WARNING,
                    _node_ip_address="127.0.0.1",
                    _temp_dir=str(home / "ray"),  # Ray opens this folder to every user; the one above stays shut.
                )
            stop_marking()
            yield home
        finally:
            ray.shutdown()


@contextmanager
def _moved_home(home: Path) -> Iterator[None]:
    """For the processes started meanwhile, which must still find packages installed with --user."""
    own_home = str(Path.home())
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    try:
        yield
    finally:
        os.environ["HOME"] = own_home
