"""Runs `oarlock serve` in a process of its own, as a user would."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from oarlock.core.errors import OarlockError


@contextmanager
def served(arguments: Sequence[str], cache: Path) -> Iterator[tuple[str, float]]:
    """Yields the server's address, and the seconds from the start of its process until it was ready."""
    command = [
        sys.executable,
        "-m",
        "oarlock",
        "serve",
        "--port=0",
        "--no-prefix-cache",
        "--speculation=off",
        *arguments,
    ]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OARLOCK_")}  # Settings.
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment | {"XDG_CACHE_HOME": str(cache)}
    ) as server:
        try:
            if not (server.stdout and (announcement := server.stdout.readline())):
                raise OarlockError("the server did not start")
            yield announcement.split()[-1], time.perf_counter() - began
        finally:
            server.terminate()
