import pytest

from oarlock.core.plan import StepLimits
from oarlock.scheduler.budget import PrefillBudget

LIMITS = StepLimits(slots=256, tokens=2048, logits=256, max_context=65_536)


@pytest.mark.parametrize(("streams", "waiting", "tokens"), [(0, 1, 2048), (8, 1, 1536), (8, 3, 1536), (8, 4, 2040)])
def test_running_streams_get_short_steps_until_requests_pile_up(streams, waiting, tokens):
    assert PrefillBudget(LIMITS, 1e9, streams, waiting).fit(0, scored=False) == pytest.approx(tokens, abs=1)


def test_a_chunk_deep_in_a_context_is_short_even_with_a_backlog():
    assert PrefillBudget(LIMITS, 16_000, 8, 100).fit(48_000, scored=False) < 2048 / 3
