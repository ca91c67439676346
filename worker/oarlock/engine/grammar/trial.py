"""Compiles a large constraint in a forked child first, since no thread can be stopped inside llguidance."""

import os
import resource
import signal
import time
from collections.abc import Callable

MOST_SECONDS = 5  # Of processor time.
_LONGEST_WAIT_SECONDS = 120
_POLL_SECONDS = 0.005


def try_compiling(compile: Callable[[], object], abandoned: Callable[[], bool], seconds: int = MOST_SECONDS) -> None:
    """Raises ValueError unless `compile` ends in time, with a result or an exception."""
    if not (child := os.fork()):
        try:
            os.closerange(3, resource.getrlimit(resource.RLIMIT_NOFILE)[0])  # Or rank 0 would miss the worker's death.
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
            signal.alarm(_LONGEST_WAIT_SECONDS)
            compile()
        finally:
            os._exit(0)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if abandoned():
            os.kill(child, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
    if ended[1]:
        raise ValueError(f"it is too complex to compile in {seconds} s")
