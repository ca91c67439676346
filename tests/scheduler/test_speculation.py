"""When to draft. Time here is simulated, from the costs that the scheduler is given."""

import pytest
from msgspec.structs import replace

from oarlock.core.requests import Request
from oarlock.core.speculation import BLOCK_HEAD, HEAD, LOOKUP, Costs
from oarlock.scheduler.speculation.policy import Outcome, Speculator
from oarlock.scheduler.speculation.stats import DraftStats
from tests.scheduler.simulation import COSTS, SELF_DRAFT, Simulation, run_alone


def draft_alone(**changes):
    return replace(COSTS, proposers=(replace(SELF_DRAFT, **changes),))


def simulate(speculation, costs=COSTS):
    return Simulation(slots=32, tokens=64, logits=64, pages=800, speculation=speculation, costs=costs)


def milliseconds(simulation, acceptance, streams=1, new_tokens=300):
    def of(by_size, count):
        return next((value for size, value in by_size.items() if size >= count), 7)

    simulation.plans.clear()
    simulation.device.drafted.clear()
    simulation.device.acceptance = acceptance
    simulation.run(*(Request(index, [index], new_tokens) for index in range(streams)))
    verify_steps = [plan.segments for plan in simulation.plans if plan.verify]
    return sum(of(COSTS.decode, len(plan.segments)) for plan in simulation.plans if not plan.verify) + sum(
        passes * of(SELF_DRAFT.seconds, len(segments)) + of(COSTS.verify, sum(segment.count for segment in segments))
        for segments, passes in zip(verify_steps, simulation.device.drafted, strict=True)
    )


def speed_up(acceptance, streams=1, new_tokens=300, costs=COSTS):
    off, auto = (milliseconds(simulate(mode, costs), acceptance, streams, new_tokens) for mode in ("off", "auto"))
    return off / auto


@pytest.mark.parametrize("streams", [1, 4, 16])
@pytest.mark.parametrize("overconfident", [False, True])
def test_draft_tokens_that_all_fail_cost_under_three_percent(streams, overconfident):
    simulation, plain = simulate("auto"), milliseconds(simulate("off"), 0, streams)
    simulation.device.overconfident = overconfident
    assert 1 <= milliseconds(simulation, 0, streams) / plain < 1.03
    assert milliseconds(simulation, 1, streams) <= plain
    assert milliseconds(simulation, 0, streams) / plain < 1.03  # With all the credit that success has left.


@pytest.mark.parametrize("streams", [2, 4, 8])
def test_a_stream_whose_drafts_all_fail_does_not_pay_for_the_gains_of_others(streams):
    speculator, batch = Speculator(COSTS, forced=False), [DraftStats([7] * 20) for _ in range(streams)]
    steps = 0
    for _ in range(300):  # The first stream gets one token from each.
        choice = speculator.choose(batch)
        steps += choice.steps if choice else 1
        if choice:
            counts = [0] + [choice.depth] * (streams - 1)
            speculator.learn(
                choice, [Outcome(each, choice.depth, count) for each, count in zip(batch, counts, strict=True)]
            )
    assert 1 < steps / 300 < 1.03


@pytest.mark.parametrize("acceptance", [0.75, 0.85, 0.95])
def test_stopping_early_beats_a_fixed_depth(acceptance):
    fixed = speed_up(acceptance, new_tokens=1500, costs=draft_alone(stops_early=False))
    assert speed_up(acceptance, new_tokens=1500, costs=draft_alone()) > 1.05 * fixed


def test_a_draft_that_cannot_stop_early_gets_no_floor():
    simulation = simulate("auto", replace(COSTS, proposers=(LOOKUP, replace(SELF_DRAFT, stops_early=False))))
    milliseconds(simulation, 0.9)
    assert {plan.verify.confidence_floor for plan in simulation.plans if plan.verify} == {0}


def test_draft_tokens_that_were_not_made_are_not_counted():
    simulation = simulate("always")
    simulation.device.propose = lambda segments, floor: [[1, 1][: segment.count - 1] for segment in segments]
    simulation.run(Request(0, [7], 60))
    assert simulation.plans[1].segments[0].count == 8
    assert (
        simulation.scheduler.verifier.draft_tokens
        == simulation.scheduler.verifier.accepted_tokens
        == sum(simulation.device.drafted)
    )


def test_gain_follows_acceptance_and_load():
    assert speed_up(0.95) > speed_up(0.8) > 1.2
    assert speed_up(0.8) > speed_up(0.8, streams=8) >= 1
    assert speed_up(0.8, streams=24) == pytest.approx(1, abs=0.01)


def test_a_draft_as_slow_as_the_model_is_never_used():
    assert speed_up(1, costs=draft_alone(seconds=COSTS.decode)) == 1


def test_lookup_is_tried_only_where_the_latest_tokens_have_occurred_before():
    tokens = list(range(1, 30))
    stats = DraftStats(tokens)
    assert stats.acceptance(LOOKUP) == 0
    tokens += [5, 6, 7]
    short_match = stats.acceptance(LOOKUP)
    tokens += range(8, 14)
    assert 0 < short_match < stats.acceptance(LOOKUP)
    tokens.append(1)
    assert stats.acceptance(LOOKUP) == 0


def test_draft_tokens_past_a_stop_are_not_counted():
    stop = run_alone(Request(0, [7], 3))[0][-1]
    request = Request(0, [7], 50, stop_token_ids=frozenset({stop}))
    simulation = Simulation(tokens=64, logits=64, speculation="always")
    simulation.device.acceptance = 1
    simulation.run(request)
    assert len(simulation.tokens(request)) == 3  # One from the prompt, one accepted draft token, and the stop.
    assert simulation.scheduler.verifier.draft_tokens == simulation.scheduler.verifier.accepted_tokens == 1


def test_a_head_that_drafts_a_block_pays_for_one_pass_at_any_depth():
    def choice(profile):
        costs = Costs({1: 10}, {8: 10, 16: 20, 32: 40}, 0, (replace(profile, seconds={1: 2}, stops_early=False),))
        chosen = Speculator(costs, forced=False).choose([DraftStats([7])])
        return chosen.depth, chosen.steps

    assert choice(BLOCK_HEAD) == (7, 1.2)
    assert choice(HEAD) == (3, 1.6)
