"""The mask maker's process, driven as rank 0 drives it."""

from contextlib import closing
from multiprocessing.connection import wait

import numpy as np
import pytest

from oarlock.core.requests import Constraint
from oarlock.engine.grammar.messages import Advance, Close, Open, Setup
from oarlock.engine.grammar.process import MakerProcess
from tests.serving.toy import EOS, PIECES, byte_ids, write_toy


@pytest.fixture
def maker(tmp_path):
    with closing(MakerProcess(Setup(str(write_toy(tmp_path)), len(PIECES), (EOS,), most_requests=2))) as maker:
        yield maker


def ask(maker, message):
    maker.send(message)
    while not (answers := maker.receive()):
        assert wait([maker.channel.fileno()], 60) and not maker.died
    [answer] = answers
    return answer


def allowed(maker, answer):
    return np.unpackbits(maker.masks[answer.row].view(np.uint8), bitorder="little").nonzero()[0].tolist()


def test_a_request_is_served_to_its_end_while_a_slow_grammar_compiles(maker):
    chain = "".join(f'rule{index} ::= "a" rule{index + 1}\n' for index in range(1500))
    maker.send(Open(0, Constraint("grammar", f'root ::= rule0\n{chain}rule1500 ::= "b"'), []))
    x, y, z = byte_ids(b"xyz")
    assert allowed(maker, ask(maker, Open(1, Constraint("regex", "xyz"), [x]))) == [y]
    assert [allowed(maker, ask(maker, Advance({1: token}))) for token in (y, z)] == [[z], [EOS]]


def test_rows_are_used_again_and_any_error_is_answered(maker):
    for request_id in range(2 * len(maker.masks)):
        assert not ask(maker, Open(request_id, Constraint("regex", "x"), [])).error
        maker.send(Close(request_id))
    for request_id, (text, words) in enumerate([('{"\\ud800": 1}', "keyword ?"), ("[" * 99_999, "nested too deeply")]):
        assert words in ask(maker, Open(request_id, Constraint("json_schema", text), [])).error
