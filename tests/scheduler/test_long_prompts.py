"""Short prompts beside a long one."""

import pytest

from oarlock.core.plan import CONTINUE
from oarlock.core.requests import Request
from tests.scheduler.simulation import Simulation
from tests.scheduler.test_cache_groups import every_layout, text

LONG = 8000


def beside_long_prompts(count, layout="dense"):
    simulation = Simulation(layout=layout, pages=5000, slots=8, tokens=512, context_per_token=2000)
    for index in range(count):
        simulation.scheduler.submit(Request(index, text(index, LONG), 1))
    for _ in range(10):
        simulation.step()
    return simulation


@every_layout
@pytest.mark.parametrize("long_ones", [1, 2])
def test_a_short_prompt_gets_the_next_step_to_itself(layout, long_ones):
    simulation = beside_long_prompts(long_ones, layout)
    planned = len(simulation.plans)
    assert len(simulation.loop.in_flight) <= 1
    simulation.scheduler.submit(Request(9, text(9, 100), 1))
    while not simulation.outputs[9]:
        simulation.step()
    assert [(segment.start, segment.count) for segment in simulation.plans[planned].segments] == [(0, 100)]


@pytest.mark.parametrize("length", [2, 200, 1500])
def test_a_long_prompt_gets_half_of_the_time_under_a_flood_of_short_ones(length):
    simulation = beside_long_prompts(1)
    first = len(simulation.plans)
    for index in range(1, 10_000):
        simulation.scheduler.submit(Request(index, text(index, length), 1))
        simulation.step()
        if simulation.outputs[0]:
            break
    time = {True: 0, False: 0}
    for plan in simulation.plans[first:]:
        for each in plan.segments:
            time[each.slot == 0] += each.count * (1 + (each.start + each.count / 2) / 2000)
    assert simulation.outputs[0] and 0 < time[False] < 1.2 * time[True]


def test_deep_chunks_fill_whole_tiles():
    simulation = Simulation(pages=1000, tokens=1024, context_per_token=6000)
    simulation.run(Request(0, [1], 200), Request(1, text(1, LONG), 1))
    steps = [plan.segments for plan in simulation.plans[1:] if plan.segments[-1].start != CONTINUE]
    assert len(steps) > 10 and all(sum(each.count for each in step) % 128 == 0 for step in steps[:-1])
