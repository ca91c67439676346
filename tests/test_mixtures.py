"""Mixtures of experts from real tools give the logits that transformers gave."""

import pytest

from tests.support.checkpoints import moe_answers, moe_checkpoint, moe_models
from tests.test_checkpoints import check_expected_logits


@pytest.mark.parametrize("name", moe_models())
def test_a_checkpoint_gives_its_expected_logits(name, target):
    check_expected_logits(moe_checkpoint(name), moe_answers(name), target)
