"""A small process that cleans up after the driver, even after SIGKILL.

Ray's own processes mostly end with the driver, but its agents stay for a minute, trying to report that death.
"""

import os
import select
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_POLL_SECONDS = 0.2


@contextmanager
def reaper() -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yields a private folder, and a function that stops the marking of this process's new descendants.

    The folder and the marked processes go at the end.
    """
    from oarlock.core.temporary import check_temporary_room, temporary_root  # The reaper itself does without Oarlock.

    check_temporary_room()
    folder = Path(tempfile.mkdtemp(prefix="oarlock-", dir=temporary_root()))
    command = [sys.executable, "-P", __file__, str(os.getpid()), str(folder)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, start_new_session=True
    ) as process:
        yield folder, lambda: print(file=process.stdin, flush=True)


@contextmanager
def reaped_folder() -> Iterator[Path]:
    with reaper() as (folder, stop_marking):
        stop_marking()
        yield folder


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
