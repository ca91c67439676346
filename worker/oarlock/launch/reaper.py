"""A small process that cleans up after the driver, even after SIGKILL.

Ray's own processes mostly end with the driver, but its agents stay for a minute, trying to report that death.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def reaper(folder: Path) -> Iterator[Callable[[], None]]:
    """Yields a function that marks this process's descendants since entering. They and `folder` go when it leaves."""
    command = [sys.executable, "-P", __file__, str(folder)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, start_new_session=True
    ) as process:
        earlier = set(psutil.Process().children(recursive=True))

        def mark() -> None:
            for child in set(psutil.Process().children(recursive=True)) - earlier:
                print(child.pid, file=process.stdin, flush=True)

        yield mark


def _reap(folder: str) -> None:
    marked = []
    for line in sys.stdin:  # It ends when the driver closes it or dies.
        with suppress(psutil.NoSuchProcess):
            marked.append(psutil.Process(int(line)))  # This object is not fooled when the id is used again.
    for process in marked:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1])
