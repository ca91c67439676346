"""Constrained sequences whose masks come at any time."""

import random

import pytest

from oarlock.core.requests import Constraint, Request
from tests.scheduler.simulation import VOCABULARY, Simulation, run_alone

ANY = Constraint("regex", ".*")


class MaskedSimulation(Simulation):
    """`delay(request id)` is how many steps a mask takes; 0 is in time for the step that is running."""

    def __init__(self, delay, **sizes):
        super().__init__(**sizes)
        self.delay, self.due, self.masked_tokens, self.waits = delay, {}, {}, 0

    def step(self):
        self.record(self.loop.step())
        for request_id, seen in self.masked_tokens.items():
            outputs = self.outputs[request_id]
            if len(outputs) > seen and not outputs[-1].finish:
                assert len(outputs) == seen + 1 and request_id not in self.due, "a token was drawn without its mask"
                self.masked_tokens[request_id], self.due[request_id] = len(outputs), self.delay(request_id)
        self.due = {request_id: steps - 1 for request_id, steps in self.due.items()}
        for request_id in [request_id for request_id, steps in self.due.items() if steps < 0]:
            del self.due[request_id]
            self.scheduler.note_mask(request_id, ready=True)
        self.waits += self.scheduler.masks.missing
        self.scheduler.masks.settle()

    def run(self, *requests):
        self.masked_tokens = {request.id: 0 for request in requests if request.constraint}
        super().run(*requests)


@pytest.mark.parametrize("speculation", ["off", "always"])
@pytest.mark.parametrize("layout", ["dense", "everything"])
@pytest.mark.parametrize("seed", range(20))
def test_late_masks_change_no_token_under_preemption_and_speculation(seed, layout, speculation):
    pick, long_after = random.Random(seed), 40 if seed % 2 else None
    sizes = {
        "pages": 10 if layout == "dense" else 60,
        "layout": layout,
        "logits": 32,
        "speculation": speculation,
        "long_rope_after": long_after,
    }
    simulation = MaskedSimulation(lambda _: pick.choice([0, 0, 0, 1, 6]), **sizes)
    prompts = (pick.choices(range(VOCABULARY), k=pick.randrange(1, 70)) for _ in range(10))
    requests = [
        Request(
            index, prompt, pick.randrange(1, 50), stop_token_ids=frozenset([0]), constraint=pick.choice([ANY, None])
        )
        for index, prompt in enumerate(prompts)
    ]
    simulation.run(*requests)
    turns = [Request(10 + each.id, [*each.token_ids, *simulation.tokens(each), 1], 1) for each in reversed(requests)]
    simulation.run(*turns)
    for request in requests + turns:
        assert simulation.tokens(request) == run_alone(request, long_after)[0]
    assert simulation.scheduler.cache.used_pages == 0


@pytest.mark.parametrize("speculation", ["off", "always"])
@pytest.mark.parametrize("layout", ["recurrent", "only-windows"])
def test_a_next_turn_resumes_from_a_reply_however_it_ended(layout, speculation):
    """By its length, a stop token or a cancel, and perhaps with drafts in flight or just after a late mask."""
    pick = random.Random(0)
    for _ in range(250):
        sizes = {"pages": 30, "logits": 32, "layout": layout, "speculation": speculation, "check_holding": True}
        simulation = MaskedSimulation(lambda _: pick.choice([0, 1, 3]), **sizes)
        stops = frozenset(pick.sample(range(VOCABULARY), pick.choice([0, 3])))
        prompt, constraint = pick.choices(range(VOCABULARY), k=pick.randint(26, 33)), pick.choice([ANY, None])
        request = Request(0, prompt, pick.randint(1, 40), stop_token_ids=stops, constraint=constraint)
        simulation.masked_tokens = {0: 0} if constraint else {}
        simulation.scheduler.submit(request)
        for _ in range(pick.choice([2, 3, 4, 6, 200])):
            simulation.step()
        if not constraint and simulation.loop.in_flight and pick.random() < 0.5:
            simulation.commit()
        simulation.scheduler.cancel(0)
        simulation.due.clear()
        turn = Request(1, [*prompt, *simulation.tokens(request), 1], 1)
        simulation.run(turn)
        assert simulation.tokens(turn) == run_alone(turn)[0]
        assert stops or len(turn.token_ids) - simulation.outputs[1][0].cached_tokens <= 34


def test_a_slow_grammar_is_seldom_waited_for_and_costs_the_others_no_step():
    simulation = MaskedSimulation(lambda request_id: 2 if request_id == 0 else 0, pages=200)
    simulation.run(Request(0, [1], 200, constraint=ANY), Request(1, [2], 600, constraint=ANY), Request(2, [3], 600))
    assert all({1, 2} <= {segment.slot for segment in plan.segments} for plan in simulation.plans[:600])
    assert simulation.waits <= 6
