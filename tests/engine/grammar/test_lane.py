import threading
from queue import SimpleQueue

import pytest

from oarlock.engine.grammar.lane import Lane


@pytest.mark.parametrize("stuck", [{0}, {3}, {6}, {1, 2, 5}])
def test_stuck_jobs_hold_up_none_before_or_after_them(stuck):
    sent, release = SimpleQueue(), threading.Event()

    def send(answers):
        while answers:
            sent.put(answers.pop(0))

    def job(index):
        return lambda: index if index not in stuck or release.wait() else None

    Lane(send).put(job(index) for index in range(7))
    assert {sent.get(timeout=30) for _ in range(7 - len(stuck))} == set(range(7)) - stuck
    release.set()
    assert {sent.get(timeout=30) for _ in stuck} == stuck
