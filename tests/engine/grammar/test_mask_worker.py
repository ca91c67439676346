"""The mask worker's process, driven as rank 0 drives it."""

import itertools
import json
import os
import signal
import threading
from contextlib import closing
from multiprocessing.connection import wait
from queue import SimpleQueue
from unittest.mock import ANY

import numpy as np
import psutil
import pytest

from oarlock.core.requests import Constraint
from oarlock.engine.grammar.lane import Lane
from oarlock.engine.grammar.mask_worker import CompileQueue
from oarlock.engine.grammar.messages import Advance, Answer, Close, Open, Setup
from oarlock.engine.grammar.process import MaskWorkerProcess
from oarlock.engine.grammar.trial import MOST_SECONDS, try_compiling
from tests.serving.expect import eventually
from tests.serving.toy import EOS, PIECES, byte_ids, toy_tokenizer


def start(silent_seconds=60):
    setup = Setup(len(PIECES), (EOS,), most_requests=2, silent_seconds=silent_seconds)
    return closing(MaskWorkerProcess(setup, toy_tokenizer().to_str().encode()))


def ask(worker, message):
    worker.send(message)
    while not (answers := worker.receive()):
        assert wait([worker.channel.fileno()], 60) and not worker.died
    [answer] = answers
    return answer


def allowed(worker, answer):
    return np.unpackbits(worker.masks[answer.mask_index].view(np.uint8), bitorder="little").nonzero()[0].tolist()


def test_masks_follow_a_request_and_are_used_again_and_any_error_is_answered():
    x, y, z = byte_ids(b"xyz")
    with start() as worker:
        assert allowed(worker, ask(worker, Open(-1, Constraint("regex", "xyz"), [x]))) == [y]
        assert [allowed(worker, ask(worker, Advance({-1: token}))) for token in (y, z)] == [[z], [EOS]]
        for request_id in range(2 * len(worker.masks)):
            assert not ask(worker, Open(request_id, Constraint("regex", "x"), [])).error
            worker.send(Close(request_id))
        for request_id, (text, words) in enumerate([('{"$ref": "\\ud800"}', "$ref ?"), ("[" * 99_999, "too deeply")]):
            assert words in ask(worker, Open(request_id, Constraint("json_schema", text), [])).error


def test_abandoned_compiling_stops_and_holds_up_no_one():
    endless = Constraint("json_schema", json.dumps({"patternProperties": {f"^a{i}$": {} for i in range(5000)}}))
    large = Constraint("json_schema", json.dumps({"enum": list(range(9000))}))
    with start() as worker:
        ask(worker, Open(-1, Constraint("regex", "x"), []))
        for request_id in range(8):
            worker.send(Open(request_id, endless, [], client=1))
        process = psutil.Process(worker._process.pid)
        eventually(lambda: len(process.children()) == 2)
        assert ask(worker, Open(9, large, [], client=2)) == Answer(9, ANY)
        for request_id in reversed(range(8)):
            worker.send(Close(request_id))
        eventually(lambda: not process.children())
        assert process.cpu_times().children_user < MOST_SECONDS


@pytest.mark.full
def test_a_trial_has_a_limit():
    with pytest.raises(ValueError, match="too complex to compile in 1 s"):
        try_compiling(lambda: sum(itertools.count()), lambda: False, seconds=1)


def test_one_clients_slow_grammars_leave_threads_for_another():
    done, release = SimpleQueue(), threading.Event()

    def send(answers):
        while answers:
            done.put(answers.pop())

    queue = CompileQueue(Lane(send))
    for _ in range(20):
        queue.put(1, lambda: release.wait() and "slow")
    queue.put(2, lambda: "quick")
    assert done.get(timeout=30) == "quick"
    release.set()
    assert [done.get(timeout=30) for _ in range(20)] == ["slow"] * 20


@pytest.mark.parametrize("ready", [False, True])
def test_a_stopped_worker_is_killed_even_while_rank_0_waits_to_send(ready):
    with start(silent_seconds=1) as worker:
        if ready:
            ask(worker, Open(0, Constraint("regex", "x"), []))
        os.kill(worker._process.pid, signal.SIGSTOP)
        worker.send(Open(1, Constraint("regex", "x" * 2**24), []))  # More than a socket holds.
        assert wait([worker.channel.fileno()], 60)
        assert not worker.receive() and worker.died and worker.froze
