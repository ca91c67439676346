"""Every call to Ray that a serving driver makes goes through here, since any may block while Ray's head is away."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from ray.exceptions import RayError

from oarlock.core.errors import StartupError

T = TypeVar("T")

ANSWER_SECONDS = 30.0


async def call_ray(function: Callable[[], T]) -> T:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(queue_ray_call(function)), ANSWER_SECONDS)
    except TimeoutError:
        raise StartupError(f"Ray did not answer within {ANSWER_SECONDS:g} s; its head may be down") from None
    except RayError as error:
        raise StartupError(f"Ray failed: {' '.join(str(error).split())}") from error


def queue_ray_call(function: Callable[[], T]) -> Future[T]:
    """Calls run one at a time and in order, so a clean-up follows even a call that was given up on."""
    _calls().put((function, future := Future[T]()))
    return future


@cache
def _calls() -> queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]:
    calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()

    def run_calls() -> None:
        while True:
            _run(*calls.get())

    threading.Thread(target=run_calls, name="ray-calls", daemon=True).start()  # An executor's would hold up the exit.
    return calls


def _run(function: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
