"""Threads that run the mask worker's jobs, so that a long one holds up no other."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from oarlock.comm.channel import ChannelClosed
from oarlock.engine.grammar.messages import Answer

Job = Callable[[], Answer]

_THREADS = 8
_PATIENCE_SECONDS = 0.002


class Lane:
    def __init__(self, send: Callable[[list[Answer]], None]) -> None:
        """`send` empties the list that it is given."""
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._send = send
        for _ in range(_THREADS):
            threading.Thread(target=self._work, daemon=True).start()

    def put(self, jobs: Iterable[Job]) -> None:
        """One thread takes them in turn, since passing the GIL around costs more than a short job does.

        If it is slow about it, its answers so far are sent and another thread joins it.
        """
        if remaining := deque(jobs):
            self._share(remaining, [])

    def _share(self, jobs: deque[Job], answers: list[Answer]) -> None:
        several = len(jobs) + len(answers) > 1
        self._tasks.put(partial(self._drain, jobs, answers))
        if several:
            self._tasks.put(partial(self._relieve, jobs, answers))

    def _drain(self, jobs: deque[Job], answers: list[Answer]) -> None:
        with suppress(IndexError):
            while True:
                answers.append(jobs.popleft()())
        self._send(answers)

    def _relieve(self, jobs: deque[Job], answers: list[Answer]) -> None:
        time.sleep(_PATIENCE_SECONDS)
        self._send(answers)
        if jobs:
            self._share(jobs, answers)

    def _work(self) -> None:
        with suppress(ChannelClosed):
            while True:
                self._tasks.get()()
