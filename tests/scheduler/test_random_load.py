import random

import pytest
from msgspec.structs import replace

from oarlock.core.plan import PAGE_TOKENS
from oarlock.core.requests import Request, Sampling
from tests.scheduler.simulation import POISON, VOCABULARY, Simulation, run_alone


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
    return Request(request_id, prompt, rng.randint(1, min(60, context - len(prompt))), sampling, stops, adapter=adapter)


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


@pytest.mark.parametrize("seed", range(240))
def test_any_load_gives_the_outputs_of_sequential_runs_and_leaks_nothing(seed):
    rng = random.Random(seed)
    slots, pages = rng.choice([1, 3, 8]), rng.choice([1, 3, 6, 10, 24])
    long_rope_after = rng.choice([None, 32, 45])
    speculation = ["off", "auto", "always"][seed % 3]
    room = 0 if speculation == "off" else 32
    simulation = Simulation(
        speculation=speculation,
        long_rope_after=long_rope_after,
        slots=slots,
        tokens=room + slots + rng.choice([0, 13, 100]),
        logits=room + slots + rng.choice([0, 20]),
        pages=pages,
        prefix_cache=rng.random() < 0.8,
        context_per_token=rng.choice([4.0, 100.0, 1e9]),
    )
    scheduler, context = simulation.scheduler, pages * PAGE_TOKENS
    histories, requests, cancelled = [[]], [], {}
    arrival_rate, cancel_rate = rng.choice([0.05, 0.7]), rng.choice([0, 0.1])
    while len(requests) < 25 or not scheduler.idle:
        if len(requests) < 25 and rng.random() < arrival_rate:
            request = random_request(rng, len(requests), context, histories)
            request = replace(request, client=rng.randrange(1 + seed % 4), priority=rng.choice([0, 0, -2, 5]))
            requests.append(request := continued(rng, request, long_rope_after) if rng.random() < 0.2 else request)
            histories.append(request.token_ids + ([] if request.score else run_alone(request, long_rope_after)[0]))
            scheduler.submit(request)
        if requests and rng.random() < cancel_rate:
            victim = rng.choice(requests).id
            cancelled.setdefault(victim, len(simulation.outputs[victim]))
            scheduler.cancel(victim)
        simulation.step()
        if simulation.loop.in_flight and rng.random() < 0.1:
            simulation.commit()
        assert len(simulation.plans) < 50_000

    for request in requests:
        check_outputs(request, simulation.outputs[request.id], request.id in cancelled, long_rope_after)
    assert all(len(simulation.outputs[victim]) == count for victim, count in cancelled.items())
    assert scheduler.cache.used_pages == 0
    whole_pool = Request(len(requests), [VOCABULARY] * (context - 1), 1)
    simulation.run(whole_pool)
    check_outputs(whole_pool, simulation.outputs[whole_pool.id], False, long_rope_after)
