"""Windows and recurrent states: what they hold, and where a later request can resume."""

import random

import pytest

from oarlock.core.plan import CONTINUE
from oarlock.core.requests import Request
from tests.scheduler.simulation import LAYOUTS, POISON, VOCABULARY, Simulation, run_alone

every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def text(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def ask(simulation, prompt, max_tokens=1, **fields):
    """The reply, and how many tokens came from the cache."""
    request = Request(len(simulation.outputs), prompt, max_tokens, **fields)
    simulation.run(request)
    assert simulation.tokens(request) == run_alone(request)[0]
    return simulation.tokens(request), simulation.outputs[request.id][0].cached_tokens


def prefilled(simulation):
    return sum(each.count for plan in simulation.plans for each in plan.segments if each.start != CONTINUE)


@every_layout
@pytest.mark.parametrize("speculation", ["off", "always"])
@pytest.mark.parametrize("rewritten", [0, 5, 60])
def test_a_next_turn_and_a_retry_recompute_at_most_128_tokens(layout, speculation, rewritten):
    """A template may drop the reply's opening, which ended the last prompt."""
    simulation = Simulation(layout=layout, pages=1500, tokens=200, logits=32, speculation=speculation)
    pick, history = random.Random(rewritten), []
    for turn in range(6):
        prompt = history + text(turn, rewritten + pick.choice([3, 70, 129, 300]))
        reply, cached = ask(simulation, prompt, pick.choice([1, 17, 150]))
        assert len(history) - cached <= 128
        assert len(prompt) - ask(simulation, prompt)[1] <= 128
        history = prompt[:-rewritten] if rewritten else prompt + reply


@every_layout
def test_a_reply_that_stops_is_resumed_from_near_its_end(layout):
    simulation, prompt = Simulation(layout=layout, pages=200), text(0, 30)
    tokens = run_alone(Request(0, prompt, 200))[0]
    last_new = max(tokens, key=tokens.index)
    reply, _ = ask(simulation, prompt, 200, stop_token_ids=frozenset([last_new]))
    assert len(reply) > 100 and len(prompt + reply) - ask(simulation, [*prompt, *reply, 1])[1] <= 16


@every_layout
@pytest.mark.parametrize("speculation", ["off", "always"])
def test_a_next_turn_need_not_repeat_the_very_end_of_a_reply(layout, speculation):
    """A stop string may have cut it, or a template may write its tool call in another way."""
    for seed, length in enumerate(range(130, 330, 13)):
        simulation = Simulation(layout=layout, pages=300, logits=32, speculation=speculation)
        prompt = text(seed, 100 + seed)
        kept = prompt + ask(simulation, prompt, length)[0][: -3 * seed - 1]
        assert len(kept) - ask(simulation, kept + text(0, 5))[1] <= 128


@every_layout
@pytest.mark.parametrize("shared", [129, 191, 700])
def test_the_third_prompt_to_share_a_system_prompt_recomputes_at_most_128_tokens(layout, shared):
    """The pool is too small to keep every page that the windows have left."""
    pages = 3 * 100 + 2 * LAYOUTS[layout].sequence_pages(1500, 100) if layout != "only-windows" else 400
    simulation = Simulation(layout=layout, pages=pages, tokens=100, max_context=2000)
    hits = [ask(simulation, text(0, shared) + text(seed, 600), 20)[1] for seed in (1, 2, 3, 4)]
    assert shared - min(hits[2:]) <= 128


def test_windows_hold_only_what_they_read():
    simulation = Simulation(layout="windows", pages=4 * (64 + 2 * 9), max_context=1024, tokens=64)
    requests = [Request(seed, text(seed, 800), 200) for seed in range(4)]
    simulation.run(*requests)
    assert max(len(plan.segments) for plan in simulation.plans) == 4 and simulation.scheduler.preemptions == 0


def test_the_pages_that_a_window_leaves_do_not_push_other_prompts_out():
    simulation = Simulation(layout="windows", pages=150, max_context=2000)
    ask(simulation, text(0, 200))
    ask(simulation, text(1, 1200))
    assert ask(simulation, text(0, 200))[1] == 192


@every_layout
@pytest.mark.parametrize("own", [0, 300], ids=["choices", "chats"])
def test_requests_that_come_together_compute_their_prefix_once(layout, own):
    simulation = Simulation(layout=layout, pages=1000, slots=8, tokens=200)
    requests = [Request(seed, text(99, 1000) + text(seed, own), 5) for seed in range(6)]
    simulation.run(*requests)
    assert prefilled(simulation) <= 1000 + 6 * own + 5 * (128 if LAYOUTS[layout].state_pages else 16)
    assert [simulation.tokens(request) for request in requests] == [run_alone(request)[0] for request in requests]


@every_layout
def test_tenants_neither_share_a_prefix_nor_wait_for_one(layout):
    simulation = Simulation(layout=layout, pages=1000, tokens=200)
    simulation.run(*(Request(tenant, text(0, 700), 2, cache_salt=bytes([tenant])) for tenant in range(2)))
    assert prefilled(simulation) == 1400


@every_layout
def test_a_cancelled_prompt_goes_on_from_where_it_was_for_those_that_wait(layout):
    simulation = Simulation(layout=layout, pages=1000, tokens=100)
    leader, follower = (Request(index, text(0, 1000), 3) for index in range(2))
    simulation.scheduler.submit(leader)
    simulation.scheduler.submit(follower)
    for _ in range(5):
        simulation.step()
    simulation.scheduler.cancel(leader.id)
    simulation.run()
    assert simulation.tokens(follower) == run_alone(follower)[0] and prefilled(simulation) <= 1016


@every_layout
@pytest.mark.parametrize("cancelled", [False, True])
def test_a_prompt_that_spoils_its_own_prefix_harms_no_other(layout, cancelled):
    simulation = Simulation(layout=layout, pages=1000, tokens=300)
    spoiler, other = Request(0, [*text(0, 280), POISON, *text(1, 400)], 3), Request(1, text(0, 279), 3)
    simulation.scheduler.submit(spoiler)
    simulation.step()
    if cancelled:
        simulation.scheduler.cancel(spoiler.id)
    simulation.run(other)
    assert simulation.tokens(other) == run_alone(other)[0] and simulation.scheduler.cache.used_pages == 0
