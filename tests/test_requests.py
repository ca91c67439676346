"""Awkward requests against one real server of two ranks, which none of them may harm."""

import asyncio
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaForCausalLM

from oarlock import AsyncClient
from oarlock.api import limits
from tests.serving.expect import eventually, health, status
from tests.serving.toy import EOS, PIECES, VOCAB_SIZE, write_toy
from tests.support.checkpoints import write_tiny_llama
from tests.support.logprobs import assert_logprobs_agree
from tests.weights.helpers import edited_tensors

POOL, CONTEXT, HANG_SECONDS = 512, 600, 4
POISON = VOCAB_SIZE - 1  # Its embedding is NaN. The tokenizer lacks it, so it is never output.
TIED, TWINS = range(10, 30), range(256, 276)  # The head's rows on rank 0, and their equals on rank 1.
OTHER_EOS = 7
PROMPT = list(range(40, 80))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny_llama(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE, max_position_embeddings=CONTEXT)
    with edited_tensors(folder) as tensors:
        tensors["model.embed_tokens.weight"][POISON] = torch.nan
        tensors["lm_head.weight"][TWINS] = tensors["lm_head.weight"][TIED]
    return write_toy(folder, {"config.json": None, "generation_config.json": {"eos_token_id": [EOS, OTHER_EOS]}})


@pytest.fixture(scope="module")
def model(folder):
    return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def server(serve, folder):
    with serve(folder, gpus=2, kv_tokens=POOL, max_streams=4, step_tokens=64, hang_seconds=HANG_SECONDS) as client:
        yield client


@pytest.fixture
def client(server):
    yield server
    eventually(lambda: not any(each.used_pages or each.open_requests for each in server.status().replicas))
    assert server.status().replicas[0].restarts == 0


def checked(client, model, prompt, **options):
    result = client.generate(token_ids=prompt, ignore_eos=True, logprobs=0, **options)
    assert_logprobs_agree(model, prompt + result.token_ids, result.logprobs, exact=True)
    return result


def test_an_idle_server_is_not_taken_for_a_hung_one(client):
    until = time.monotonic() + HANG_SECONDS + 2
    while time.monotonic() < until:
        assert health(client.address) == "SERVING"
        time.sleep(0.5)


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"repetition_penalty": 1.3}], ids=str)
def test_ranks_break_a_tie_between_their_logits_alike(client, model, options):
    """A rank that went on from the twin would add another embedding, and so change every later logprob."""
    favour = dict.fromkeys([*TIED, *TWINS], 50)
    result = checked(client, model, PROMPT, max_tokens=15, temperature=0, logit_bias=favour, **options)
    assert set(result.token_ids) <= favour.keys()


def test_a_top_k_of_the_vocabulary_or_more_is_no_limit(client):
    def draw(top_k):
        return client.generate(token_ids=[5], max_tokens=30, ignore_eos=True, temperature=3, seed=0, top_k=top_k)

    assert draw(0) == draw(VOCAB_SIZE) == draw(VOCAB_SIZE + 1) == draw(2**31 - 1) != draw(5)


def test_a_seed_draws_the_same_tokens_among_unseeded_calls(client):
    def draw(seed):
        return client.generate(token_ids=[5], max_tokens=20, ignore_eos=True, temperature=1, seed=seed).token_ids

    with ThreadPoolExecutor(6) as threads:
        first, _, seeded, second, zero, _ = threads.map(draw, [None, None, 42, None, 0, None])
    assert (seeded, zero) == (draw(42), draw(0)) and first != second


@pytest.mark.parametrize("options", [{"temperature": 2}, {"temperature": 0}, {"temperature": 1, "top_k": 3}], ids=str)
@pytest.mark.parametrize("listed", [0, 20])
def test_rows_of_the_head_that_the_tokenizer_lacks_are_never_output(client, options, listed):
    padding = dict.fromkeys(range(len(PIECES), VOCAB_SIZE), 100)
    result = client.generate("a", max_tokens=20, ignore_eos=True, logit_bias=padding, logprobs=listed, **options)
    scored = client.score(token_ids=PROMPT, logprobs=listed)
    seen = [*result.token_ids, *(token for top in result.top_logprobs + scored.top_logprobs for token in top)]
    assert len(result.token_ids) == 20 and max(seen) < len(PIECES)


@pytest.mark.parametrize(("token", "stops"), [(EOS, True), (OTHER_EOS, True), (OTHER_EOS + 1, False)])
def test_each_end_of_sequence_id_ends_a_call(client, token, stops):
    for max_tokens in (1, 3):
        result = client.generate("a", max_tokens=max_tokens, logit_bias={token: 100})
        assert (result.token_ids, result.finish_reason) == (
            ([token], "stop") if stops else ([token] * max_tokens, "length")
        )


@pytest.mark.parametrize("position", [0, 15, 64, 99])
def test_logits_that_are_not_finite_end_their_call_and_leave_no_trace(client, model, position):
    clean = random.Random(position).choices(range(256), k=100)
    poisoned = [*clean[:position], POISON, *clean[position:]]
    with ThreadPoolExecutor(2) as threads:
        others = [threads.submit(checked, client, model, [first], max_tokens=30, temperature=1) for first in (5, 6)]
        for call in (client.generate, client.score, client.generate):
            with status("INTERNAL", "not finite"):
                call(token_ids=poisoned)
        assert [len(other.result().token_ids) for other in others] == [30, 30]
    assert checked(client, model, clean, max_tokens=5).cached_tokens <= position


def test_a_request_may_fill_the_pool_and_one_that_never_could_blocks_no_other(client, model):
    prompt = random.Random(0).choices(range(256), k=500)
    with ThreadPoolExecutor(3) as threads:
        fitting = [threads.submit(checked, client, model, prompt[:size], max_tokens=12) for size in (500, 9, 499)]
        for code, max_tokens in [("RESOURCE_EXHAUSTED", 13), ("RESOURCE_EXHAUSTED", 100), ("INVALID_ARGUMENT", 101)]:
            with status(code):
                client.generate(token_ids=prompt, max_tokens=max_tokens)
        assert [(len(each.result().token_ids), each.result().finish_reason) for each in fitting] == [(12, "length")] * 3


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.full)])
def test_calls_that_leave_at_any_moment_give_back_the_whole_pool(client, model, background, count):
    """Twelve callers share four slots, so most that leave early are queued. A prompt takes up to three steps."""

    async def leave(rng):
        for _ in range(math.ceil(count / 12)):
            async with AsyncClient(client.address) as own:
                prompt = rng.choices(range(256), k=rng.randint(1, 150))
                chunks = own.stream(token_ids=prompt, max_tokens=rng.choice([1, 2, 3, 300]), ignore_eos=True)
                first = asyncio.ensure_future(anext(chunks))
                await asyncio.wait([first], timeout=10 ** rng.uniform(-3, 0))
                if rng.random() < 0.5:  # The others only drop their connection.
                    first.cancel()
            await asyncio.gather(first, return_exceptions=True)

    async def all_leave():
        await asyncio.gather(*(leave(random.Random(seed)) for seed in range(12)))

    background(all_leave()).result()
    eventually(lambda: client.model_info().used_pages == 0)
    assert len(checked(client, model, [9] * (POOL - 2), max_tokens=2, timeout=60).token_ids) == 2


def around(low, high):
    """Mostly what is allowed, with both of its ends."""
    kind, anything = (st.floats, st.floats()) if isinstance(low, float) else (st.integers, st.integers(-1, 2**31 - 1))
    return st.integers(0, 9).flatmap(
        lambda roll: [anything, st.just(low), st.just(high), kind(low, high)][min(roll, 3)]
    )


TOKEN = around(0, POISON - 1).filter(lambda token: token != POISON)
OPTIONS = {name: around(*bounds) for name, bounds in limits.SAMPLING_RANGES.items()} | {
    "logprobs": around(0, 20),
    "priority": around(*limits.PRIORITY_RANGE),
    "seed": st.integers(0, 2**64 - 1),
    "logit_bias": st.dictionaries(TOKEN, around(*limits.BIAS_RANGE), max_size=3),
    "stop": st.lists(st.text(min_size=1, max_size=3), max_size=2),
    "stop_token_ids": st.lists(TOKEN, max_size=2),
}


def is_valid(request):
    ranges = limits.SAMPLING_RANGES | {"logprobs": (0, 20), "priority": limits.PRIORITY_RANGE}
    bias = request.get("logit_bias", {})
    tokens = [*request["token_ids"], *request.get("stop_token_ids", ()), *bias]
    bounded = [(request[name], ranges[name]) for name in request.keys() & ranges]
    bounded += [(token, (0, VOCAB_SIZE - 1)) for token in tokens] + [
        (each, limits.BIAS_RANGE) for each in bias.values()
    ]
    return bool(request["token_ids"]) and all(low <= value <= high for value, (low, high) in bounded)


def test_any_request_is_refused_if_out_of_range_and_otherwise_answered(client):
    @settings(derandomize=True, database=None, deadline=None, max_examples=200)
    @given(st.fixed_dictionaries({"token_ids": st.lists(TOKEN, max_size=4)}, optional=OPTIONS))
    def check(request):
        if not is_valid(request):
            with status("INVALID_ARGUMENT"):
                client.generate(max_tokens=3, **request)
            return
        result = client.generate(max_tokens=3, **request)
        assert len(result.token_ids) == 3 or result.finish_reason == "stop"
        assert all(0 <= token < len(PIECES) for token in result.token_ids)
        assert all(-math.inf < logprob <= 0 for logprob in result.logprobs)

    check()
