import random
from itertools import pairwise

import pytest

from oarlock.core.plan import CONTINUE, Segment, StepLimits, StepResult
from oarlock.core.requests import Request
from oarlock.scheduler.cache.free_runs import FreeRuns
from oarlock.scheduler.cache.manager import CacheManager
from oarlock.scheduler.scheduler import Scheduler
from tests.scheduler.simulation import POISON, Simulation, run_alone


def prompt(first, length):
    return [first] + [position % 7 for position in range(length - 1)]


def cached_tokens(simulation, token_ids):
    request = Request(1000 + len(simulation.outputs), token_ids, 1)
    simulation.run(request)
    return simulation.outputs[request.id][0].cached_tokens


def test_a_prompt_is_chunked_and_nothing_is_planned_past_max_tokens():
    simulation = Simulation(tokens=16, context_per_token=float("inf"))
    simulation.run(Request(0, prompt(1, 40), 3))
    decode = [Segment(0, CONTINUE, 1, 1)]
    chunks = [[Segment(0, 0, 16, 0)], [Segment(0, 16, 16, 0)], [Segment(0, 32, 8, 1)]]
    assert [plan.segments for plan in simulation.plans] == [*chunks, decode, decode]


def test_chunks_shrink_with_depth_while_decodes_keep_their_segments():
    simulation = Simulation(tokens=64, pages=64, context_per_token=100)
    simulation.run(Request(0, prompt(1, 4), 60), Request(1, prompt(2, 500), 1))
    shared = [plan.segments for plan in simulation.plans[1:] if any(segment.slot == 1 for segment in plan.segments)]
    assert all(segments[0] == Segment(0, CONTINUE, 1, 1) for segments in shared)
    counts = [segments[1].count for segments in shared]
    assert counts == sorted(counts, reverse=True) and counts[0] > 3 * counts[-2]


def test_a_short_prompt_does_not_pass_a_long_one_that_waits_for_pages():
    simulation = Simulation(pages=8)
    simulation.run(Request(0, prompt(1, 40), 20), Request(1, prompt(2, 110), 2), Request(2, prompt(3, 2), 2))
    assert [admission.token_ids[0] for plan in simulation.plans for admission in plan.admissions] == [1, 2, 3]


def test_the_youngest_is_preempted_and_resumes_from_its_cached_pages():
    simulation = Simulation(pages=8)
    requests = [Request(0, prompt(1, 30), 45), Request(1, prompt(2, 30), 60)]
    simulation.run(*requests)
    *_, resumed = admitting = [plan for plan in simulation.plans if plan.admissions]
    assert [admission.token_ids[0] for plan in admitting for admission in plan.admissions] == [1, 2, 2]
    assert resumed.admissions[0].prompt_tokens == 30 < len(resumed.admissions[0].token_ids)
    assert resumed.segments[0].start == 48
    assert [simulation.tokens(request) for request in requests] == [run_alone(request)[0] for request in requests]


def test_a_preempted_score_rates_each_token_once():
    simulation = Simulation(pages=8, slots=2, logits=2)
    score = Request(1, prompt(2, 90), score=True)
    simulation.run(Request(0, prompt(1, 10), 60), score)
    assert sum(admission.score for plan in simulation.plans for admission in plan.admissions) == 2
    assert simulation.tokens(score) == score.token_ids[1:]


def test_pages_stay_consecutive_as_sequences_grow_side_by_side():
    simulation = Simulation(pages=64)
    simulation.run(*(Request(index, prompt(index, 40), 100) for index in range(4)))
    tables = [slot.pages for slot in simulation.device.slots.values()]
    assert len(tables) == 4 and all(pages == list(range(pages[0], pages[0] + 9)) for pages in tables)


def test_prompts_still_get_long_runs_once_the_cache_has_filled_the_pool():
    rng, tables = random.Random(0), []
    limits = StepLimits(16, 2048, 16, 1024)
    scheduler = Scheduler(limits, CacheManager(limits, 4000, True), 1e9)
    for index in range(1000):
        scheduler.submit(Request(index, [index] * rng.randint(50, 900), rng.randint(20, 100)))
    while plan := scheduler.plan():
        tables += [grant.pages for grant in plan.grants if grant.index == 0]
        entries = sum(segment.logits for segment in plan.segments)
        scheduler.commit(StepResult([0] * entries, [0.0] * entries, {}))
    consecutive = [second == first + 1 for pages in tables[-200:] for first, second in pairwise(pages)]
    assert sum(consecutive) > 0.9 * len(consecutive)


def test_freed_pages_join_into_one_run():
    free = FreeRuns(10)
    taken = free.take(10, None, 0)
    free.give(taken[::2])
    free.give(taken[1::2])
    assert free.take(9, None, 0) == list(range(1, 10))


@pytest.mark.parametrize(("length", "cached"), [(16, 0), (17, 16), (48, 32), (49, 48)])
def test_a_repeated_prompt_computes_at_least_its_last_token(length, cached):
    simulation = Simulation()
    assert [cached_tokens(simulation, prompt(1, length)) for _ in range(2)] == [0, cached]


def test_the_cache_can_be_turned_off():
    simulation = Simulation(prefix_cache=False)
    assert [cached_tokens(simulation, prompt(1, 40)) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(("max_tokens", "cached"), [(28, 32), (29, 48)])
def test_output_is_cached_as_far_as_it_was_computed(max_tokens, cached):
    simulation, turn = Simulation(), Request(0, prompt(1, 20), max_tokens)
    simulation.run(turn)
    assert cached_tokens(simulation, turn.token_ids + simulation.tokens(turn) + [1, 2]) == cached


def test_a_running_sequence_shares_its_prompt():
    simulation = Simulation()
    simulation.scheduler.submit(Request(0, prompt(1, 40), 50))
    simulation.step()
    simulation.commit()
    assert cached_tokens(simulation, prompt(1, 40)) == 32


def test_eviction_takes_the_tail_of_the_least_recently_used():
    simulation = Simulation(pages=7)
    for first in (1, 2, 1):
        cached_tokens(simulation, prompt(first, 49))
    cached_tokens(simulation, prompt(3, 20))
    assert [cached_tokens(simulation, prompt(first, 49)) for first in (1, 2)] == [48, 32]


def test_pages_are_shared_within_an_adapter_and_the_least_recent_adapter_gives_up_its_slot():
    simulation, adapters = Simulation(), [7, 8, None, 7, 9, 7, 8]
    for index, adapter in enumerate(adapters):
        simulation.run(Request(index, prompt(1, 40), 1, adapter=adapter))
    assert [outputs[0].cached_tokens for outputs in simulation.outputs.values()] == [0, 0, 0, 32, 0, 32, 32]
    loads = [(load.adapter_slot, load.adapter) for plan in simulation.plans for load in plan.adapter_loads]
    assert loads == [(0, 7), (1, 8), (1, 9), (1, 8)]


def test_a_stream_from_a_lost_replica_passes_the_queue():
    simulation = Simulation(slots=1)
    simulation.run(Request(0, prompt(1, 4), 3), Request(1, prompt(2, 4), 3, output_ids=[7]))
    assert [(index, len(outputs)) for index, outputs in simulation.outputs.items()] == [(1, 2), (0, 3)]


def test_a_sequence_is_computed_again_once_when_it_outgrows_the_short_frequencies():
    simulation, request = Simulation(long_rope_after=40), Request(0, prompt(1, 36), 20)
    simulation.run(request)
    admissions = [(len(each.token_ids), each.long_rope) for plan in simulation.plans for each in plan.admissions]
    assert admissions == [(36, False), (41, True)]
    assert simulation.tokens(request) == run_alone(request, 40)[0] != run_alone(request)[0]


def test_nothing_is_cached_of_a_prompt_that_is_not_finite():
    simulation = Simulation()
    simulation.run(Request(0, [*prompt(1, 40), POISON], 5))
    assert [output.finish for output in simulation.outputs[0]] == ["non_finite"]
    assert cached_tokens(simulation, prompt(1, 40)) == 0


def test_a_failure_in_decode_withdraws_what_was_cached():
    simulation = Simulation()
    simulation.scheduler.submit(Request(0, prompt(1, 40), 5))
    simulation.step()
    simulation.step()
    simulation.device.run = lambda plan: StepResult([-1], [0.0], {})
    simulation.commit()
    del simulation.device.run
    assert [output.finish for output in simulation.outputs[0]] == [None, "non_finite"]
    assert cached_tokens(simulation, prompt(1, 40)) == simulation.scheduler.cache.used_pages == 0


@pytest.mark.parametrize("steps", range(8))
def test_a_cancel_at_any_step_stops_the_work_and_frees_the_pages(steps):
    simulation = Simulation(tokens=16)
    simulation.scheduler.submit(Request(0, prompt(1, 40), 4))
    for _ in range(steps):
        simulation.step()
    before = len(simulation.plans), len(simulation.outputs[0])
    simulation.scheduler.cancel(0)
    assert simulation.scheduler.cache.used_pages == 0
    simulation.run()
    assert (len(simulation.plans), len(simulation.outputs[0])) == before
