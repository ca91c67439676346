"""Threads for a request's slow preparation, which clients take turns at."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from oarlock.serving.text.tokenizer import Check

_Result = TypeVar("_Result")


class Turns:
    """One client has at most `share` jobs running or in line for a thread. Its others wait behind those."""

    def __init__(self, name: str, threads: int, share: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._share = share
        self._shares: WeakValueDictionary[int, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, client: int, job: Callable[[Check], _Result]) -> _Result:
        """If this is cancelled, the job ends when it next calls its argument, and keeps its turn until then."""
        share, abandoned = self._shares.setdefault(client, asyncio.Semaphore(self._share)), threading.Event()

        def check() -> None:
            if abandoned.is_set():
                raise CancelledError

        def work() -> _Result:
            check()
            return job(check)

        def release(done: asyncio.Future[_Result]) -> None:
            share.release()
            if not done.cancelled():
                done.exception()  # Or asyncio would log that of an abandoned job.

        await share.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        running.add_done_callback(release)
        try:
            return await asyncio.shield(running)
        finally:
            abandoned.set()

    def close(self) -> None:
        self._threads.shutdown(wait=False)
