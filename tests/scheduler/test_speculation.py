"""When to guess. Time here is simulated, from the costs that the scheduler is given."""

import pytest
from msgspec.structs import replace

from oarlock.core.requests import Request
from oarlock.scheduler.speculation import Record
from tests.scheduler.simulation import COSTS, Simulation, run_alone


def speed_up(acceptance, streams=1, new_tokens=300, costs=COSTS):
    def milliseconds(speculation):
        simulation = Simulation(slots=32, tokens=64, logits=64, pages=800, speculation=speculation, costs=costs)
        simulation.device.acceptance = acceptance
        simulation.run(*(Request(index, [index], new_tokens) for index in range(streams)))
        return sum(map(cost, simulation.plans))

    def cost(plan):
        def of(by_size, count):
            return next((value for size, value in by_size.items() if size >= count), 7)

        if not plan.round:
            return of(costs.plain, len(plan.rows))
        guesses = max(row.count - 1 for row in plan.rows) * (plan.round.proposer == "draft")
        return guesses * of(costs.guess, len(plan.rows)) + of(costs.verify, sum(row.count for row in plan.rows))

    return milliseconds("off") / milliseconds("auto")


@pytest.mark.parametrize("streams", [1, 4, 16])
def test_guesses_that_all_fail_cost_under_three_percent(streams):
    assert 0.97 < speed_up(0, streams) <= 1


def test_gain_follows_acceptance_and_load():
    assert speed_up(0.95) > speed_up(0.8) > 1.2
    assert speed_up(0.8) > speed_up(0.8, streams=8) >= 1
    assert speed_up(0.8, streams=24) == pytest.approx(1, abs=0.01)


def test_a_draft_as_slow_as_the_model_is_never_used():
    assert speed_up(1, costs=replace(COSTS, guess=COSTS.plain, lookup=False)) == 1


def test_lookup_is_tried_only_where_the_latest_tokens_have_occurred_before():
    tokens = list(range(1, 30))
    record = Record(tokens)
    assert record.acceptance("lookup") == 0
    tokens += [5, 6, 7]
    short_match = record.acceptance("lookup")
    tokens += range(8, 14)
    assert 0 < short_match < record.acceptance("lookup")
    tokens.append(1)
    assert record.acceptance("lookup") == 0


def test_guesses_past_a_stop_are_not_counted():
    stop = run_alone(Request(0, [7], 3))[0][-1]
    request = Request(0, [7], 50, stop_token_ids=frozenset({stop}))
    simulation = Simulation(tokens=64, logits=64, speculation="always")
    simulation.device.acceptance = 1
    simulation.run(request)
    assert len(simulation.tokens(request)) == 3  # One from the prompt, one right guess, and the stop.
    assert simulation.scheduler.guesses == simulation.scheduler.right_guesses == 1
