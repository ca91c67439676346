"""The mask worker's process, driven as rank 0 drives it."""

from contextlib import closing
from multiprocessing.connection import wait

import numpy as np
import pytest

from oarlock.core.requests import Constraint
from oarlock.engine.grammar.messages import Advance, Close, Open, Setup
from oarlock.engine.grammar.process import MaskWorkerProcess
from tests.serving.toy import EOS, PIECES, byte_ids, write_toy


@pytest.fixture
def worker(tmp_path):
    with closing(MaskWorkerProcess(Setup(str(write_toy(tmp_path)), len(PIECES), (EOS,), most_requests=2))) as worker:
        yield worker


def ask(worker, message):
    worker.send(message)
    while not (answers := worker.receive()):
        assert wait([worker.channel.fileno()], 60) and not worker.died
    [answer] = answers
    return answer


def allowed(worker, answer):
    return np.unpackbits(worker.masks[answer.mask_index].view(np.uint8), bitorder="little").nonzero()[0].tolist()


def test_a_request_is_served_to_its_end_while_a_slow_grammar_compiles(worker):
    chain = "".join(f'rule{index} ::= "a" rule{index + 1}\n' for index in range(1500))
    worker.send(Open(0, Constraint("grammar", f'root ::= rule0\n{chain}rule1500 ::= "b"'), []))
    x, y, z = byte_ids(b"xyz")
    assert allowed(worker, ask(worker, Open(1, Constraint("regex", "xyz"), [x]))) == [y]
    assert [allowed(worker, ask(worker, Advance({1: token}))) for token in (y, z)] == [[z], [EOS]]


def test_masks_are_used_again_and_any_error_is_answered(worker):
    for request_id in range(2 * len(worker.masks)):
        assert not ask(worker, Open(request_id, Constraint("regex", "x"), [])).error
        worker.send(Close(request_id))
    for request_id, (text, words) in enumerate([('{"\\ud800": 1}', "keyword ?"), ("[" * 99_999, "nested too deeply")]):
        assert words in ask(worker, Open(request_id, Constraint("json_schema", text), [])).error
