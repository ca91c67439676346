"""The projection prices the verify steps that a small model really runs."""

import pytest
from msgspec.structs import replace

from oarlock.core.requests import Request
from oarlock.core.speculation import DRAFT, Costs
from scripts.measure.projection import Projector
from tests.support.checkpoints import write_tiny_llama


def test_every_token_and_every_draft_token_is_counted_once(tmp_path):
    costs = Costs({1: 5}, {8: 6}, 0, (replace(DRAFT, seconds={1: 1}),))
    projector = Projector(write_tiny_llama(tmp_path / "model"), costs, tmp_path / "kernels")
    tally = projector.run(Request(index, [index, 5, 9], 40) for index in range(2))
    assert tally.tokens == 2 * 39 == tally.tokens_from_drafts + tally.plain_steps
    assert 0 < tally.draft_steps < tally.tokens_from_drafts <= tally.draft_steps + tally.draft_tokens
    assert tally.seconds == pytest.approx(5 * tally.plain_steps + 6 * tally.draft_steps + tally.draft_tokens)
