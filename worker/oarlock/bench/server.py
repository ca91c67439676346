"""Runs `oarlock serve` in a process of its own, as a user would."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from oarlock.core.errors import OarlockError


@contextmanager
def launched(arguments: Sequence[str], environment: Mapping[str, str] | None = None) -> Iterator[tuple[str, int]]:
    """Yields the server's address and its process id, once it is ready."""
    command = [sys.executable, "-m", "oarlock", "serve", "--port=0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            if not (server.stdout and (announcement := server.stdout.readline())):
                raise OarlockError("the server did not start")
            yield announcement.split()[-1], server.pid
        finally:
            server.terminate()


@contextmanager
def served(arguments: Sequence[str], cache: Path) -> Iterator[tuple[str, float]]:
    """For timing, so it drafts nothing unless told to. Yields the address, and the seconds that the start took."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OARLOCK_")}  # Settings.
    environment["XDG_CACHE_HOME"] = str(cache)
    began = time.perf_counter()
    with launched(["--speculation=off", *arguments], environment) as (address, _):
        yield address, time.perf_counter() - began
