"""A small process that cleans up after the driver, even after SIGKILL.

Ray's own processes mostly end with the driver, but its agents stay for a minute, trying to report that death.
"""

import os
import select
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_POLL_SECONDS = 0.2


@contextmanager
def reaper(folder: Path) -> Iterator[Callable[[], None]]:
    """Marks this process's new descendants until the yielded function is called. They and `folder` go at the end."""
    command = [sys.executable, "-P", __file__, str(os.getpid()), str(folder)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, start_new_session=True
    ) as process:
        yield lambda: print(file=process.stdin, flush=True)


def _reap(driver: int, folder: str) -> None:
    itself = psutil.Process()
    marked = set()  # A psutil.Process is not fooled when its id is used again.
    while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        with suppress(psutil.NoSuchProcess):
            descendants = psutil.Process(driver).children(recursive=True)
            marked |= {process for process in descendants if process.create_time() >= itself.create_time()}
    sys.stdin.read()  # Until the driver closes it or dies.
    for process in marked - {itself}:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(int(sys.argv[1]), sys.argv[2])
