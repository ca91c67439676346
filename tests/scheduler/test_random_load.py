import random

import pytest
from msgspec.structs import replace

from oarlock.core.plan import PAGE_TOKENS
from oarlock.core.requests import Request, Sampling
from tests.scheduler.simulation import LAYOUTS, POISON, VOCABULARY, Simulation, run_alone


def random_request(rng, request_id, context, histories):
    prompt = rng.choice(histories)[: rng.choice([context, rng.randrange(context)])]
    prompt = (prompt + rng.choices(range(VOCABULARY), k=rng.randint(2, 40)))[: rng.randint(2, context - 1)]
    if rng.random() < 0.08:
        prompt[rng.randrange(len(prompt))] = POISON
    sampling = Sampling(logprobs=rng.choice([None, 0, 1]))
    adapter = rng.choice([None, None, 0, 1, 2])
    if rng.random() < 0.2:
        return Request(request_id, prompt, sampling=sampling, score=True, adapter=adapter)
    stops = frozenset(rng.sample(range(VOCABULARY), rng.choice([0, 0, 3])))
    return Request(
        request_id,
        prompt,
        rng.randint(1, min(rng.choice([60, 60, 220]), context - len(prompt))),
        sampling,
        stops,
        adapter=adapter,
    )


def continued(rng, request, long_rope_after):
    """As if another replica had already output some of it."""
    tokens = run_alone(request, long_rope_after)[0]
    return replace(request, output_ids=tokens[: rng.randrange(len(tokens) or 1)])


def check_outputs(request, outputs, cancelled, long_rope_after):
    tokens, logprobs, finish = run_alone(request, long_rope_after)
    tokens, logprobs = tokens[len(request.output_ids) :], logprobs[len(request.output_ids) :]
    found = [token for output in outputs for token in output.token_ids]
    assert found == tokens[: len(found)]
    if request.score or request.sampling.logprobs is not None:
        assert [value for output in outputs for value in output.logprobs or []] == logprobs[: len(found)]
    top = [entry for output in outputs for entry in output.top_logprobs or []]
    assert top == [[pair] for pair in zip(found, logprobs, strict=False) if request.sampling.logprobs]
    assert not any(output.finish for output in outputs[:-1])
    assert not any(output.cached_tokens for output in outputs[0 if request.score else 1 :])
    assert all(output.cached_tokens < len(request.token_ids) for output in outputs)
    if not cancelled:
        assert outputs[-1].finish == finish
        assert found == tokens or (request.score and finish == "non_finite")


class Load:
    """A replica with a pool that holds little more than one longest request, and random requests for it."""

    def __init__(self, seed, layout):
        rng = self.rng = random.Random(f"{seed} {layout}")
        slots, self.context = rng.choice([1, 3, 8]), PAGE_TOKENS * rng.choice([1, 3, 6, 10, 24, 40])
        self.long_rope_after = rng.choice([None, None, 32, 45, 200])
        speculation = ["off", "auto", "always"][seed % 3]
        room = 0 if speculation == "off" else 32
        tokens = room + slots + rng.choice([0, 13, 100, 300] if self.context < 200 else [13, 100, 300])
        least = LAYOUTS[layout].sequence_pages(self.context, tokens)
        self.options = {
            "layout": layout,
            "check_holding": True,
            "speculation": speculation,
            "long_rope_after": self.long_rope_after,
            "slots": slots,
            "tokens": tokens,
            "logits": room + slots + rng.choice([0, 20]),
            "pages": int(least * rng.choice([1, 1, 1.3, 4])),
            "max_context": self.context,
            "prefix_cache": rng.random() < 0.9,
            "context_per_token": rng.choice([30.0, 300.0, 1e9]),
        }
        self.simulation = Simulation(**self.options)
        self.clients, self.histories, self.requests, self.cancelled = 1 + seed % 4, [[]], [], {}

    def arrive(self):
        """Sometimes with further choices of the same prompt."""
        rng = self.rng
        request = random_request(rng, 0, self.context, self.histories)
        client = rng.randrange(self.clients)
        request = replace(request, client=client, priority=rng.choice([0, 0, -2, 5]))
        request = replace(request, cache_salt=bytes([client % 2]), sampling=replace(request.sampling, seed=client % 2))
        self.histories.append(
            request.token_ids + ([] if request.score else run_alone(request, self.long_rope_after)[0])
        )
        for _ in range(rng.choice([1, 1, 1, 3])):
            each = replace(request, id=len(self.requests))
            self.requests.append(continued(rng, each, self.long_rope_after) if rng.random() < 0.2 else each)
            self.simulation.scheduler.submit(self.requests[-1])

    def cancel(self):
        victim = self.rng.choice(self.requests).id
        self.cancelled.setdefault(victim, len(self.simulation.outputs[victim]))
        self.simulation.scheduler.cancel(victim)

    def lose_a_rank(self):
        """A new replica goes on with each open stream, as the driver would have it."""
        old, self.simulation = self.simulation, Simulation(**self.options)
        self.simulation.outputs = old.outputs
        for request in self.requests:
            if request.id not in self.cancelled and not any(output.finish for output in old.outputs[request.id]):
                self.simulation.scheduler.submit(replace(request, output_ids=request.output_ids + old.tokens(request)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(24, 72))])
def test_any_load_gives_the_outputs_of_sequential_runs_and_leaks_nothing(seed, layout):
    load = Load(seed, layout)
    rng, requests = load.rng, load.requests
    arrival_rate, cancel_rate, failures = rng.choice([0.05, 0.7]), rng.choice([0, 0.1]), rng.choice([0, 0, 2])
    while len(requests) < 20 or not load.simulation.scheduler.idle:
        if len(requests) < 20 and rng.random() < arrival_rate:
            load.arrive()
        if requests and rng.random() < cancel_rate:
            load.cancel()
        if failures and rng.random() < 0.03:
            failures -= 1
            load.lose_a_rank()
        load.simulation.step()
        if load.simulation.loop.in_flight and rng.random() < 0.1:
            load.simulation.commit()
        assert len(load.simulation.plans) < 50_000

    simulation = load.simulation
    for request in requests:
        check_outputs(request, simulation.outputs[request.id], request.id in load.cancelled, load.long_rope_after)
    assert all(len(simulation.outputs[victim]) == count for victim, count in load.cancelled.items())
    assert simulation.scheduler.cache.used_pages == 0
    whole_pool = Request(len(requests), [VOCABULARY] * (load.context - 1), 1)
    simulation.run(whole_pool)
    check_outputs(whole_pool, simulation.outputs[whole_pool.id], False, load.long_rope_after)
