"""What a call may ask for, and what the replica is then told."""

import math

import pytest

from oarlock.api import limits
from oarlock.core.requests import MAX_LOGIT_BIAS, Sampling
from tests.serving.expect import status
from tests.serving.toy import BOS, EOS, PIECES, VOCAB_SIZE, toy_model, toy_tokenizer

CHAT = [{"role": "user", "content": "Hello"}]
NOT_NUMBERS = [math.nan, math.inf, -math.inf, 1e300]
BAD_VALUES = {
    "temperature": [-1, *NOT_NUMBERS],
    "top_p": [0, -0.1, 1.01, *NOT_NUMBERS],
    "min_p": [-0.1, 1.01, *NOT_NUMBERS],
    "top_k": [-1, 2**31],
    "repetition_penalty": [0, -1, 1e-40, *NOT_NUMBERS],
    "presence_penalty": [101, *NOT_NUMBERS],
    "frequency_penalty": [-101, *NOT_NUMBERS],
    "logit_bias": [{-1: 1}, {VOCAB_SIZE: 1}, {5: 101}, *({5: value} for value in NOT_NUMBERS)],
    "logprobs": [-1, 21, VOCAB_SIZE + 1],
    "max_tokens": [0, -1, 2**31 - 1, 1.5],
    "n": [0, -1, limits.MAX_CHOICES + 1],
    "seed": [-1, 2**64],
    "stop": [[""], ["a"] * (limits.MAX_STOPS + 1), ["a" * (limits.MAX_STOP_CHARACTERS + 1)], [3]],
    "stop_token_ids": [[-1], [VOCAB_SIZE], [5] * (limits.MAX_STOP_TOKEN_IDS + 1)],
}
BAD_PROMPTS = {
    "token_ids": [[], [5, -1], [VOCAB_SIZE, 5], [2**40], [5] * 4097, ["a"]],
    "prompt": ["a" * 5000, "a" * (limits.MAX_PROMPT_CHARACTERS + 1), "\ud800", 7],
    "messages": [[], [{"content": "no role"}], [{"role": "user", "text": "a"}], CHAT * (limits.MAX_MESSAGES + 1)],
}


def test_a_bad_value_is_refused_by_name_before_any_work(drive):
    with drive() as (client, replica):
        for field, values in BAD_VALUES.items():
            for value in values:
                with status("INVALID_ARGUMENT", field):
                    client.generate(**{"token_ids": [5], "max_tokens": 1, field: value})
        with status("INVALID_ARGUMENT", f"the limit is {MAX_LOGIT_BIAS}"):
            client.generate("a", logit_bias=dict.fromkeys(range(MAX_LOGIT_BIAS + 1), 1.0))
        assert replica.requests == []


def test_a_bad_prompt_is_refused_by_every_method(drive):
    with drive() as (client, replica):
        for call in (client.generate, client.score, lambda **request: list(client.stream(**request))):
            for field, values in BAD_PROMPTS.items():
                for value in values:
                    with status("INVALID_ARGUMENT", field):
                        call(**{field: value})
            with status("INVALID_ARGUMENT", "prompt and token_ids"):
                call(prompt="a", token_ids=[5])
        assert replica.requests == []


def test_extreme_values_that_mean_something_pass(drive):
    values = {"top_k": 2**31 - 1, "top_p": 1e-12, "temperature": 1e-12, "seed": 2**64 - 1, "logit_bias": {0: -100}}
    with drive() as (client, replica):
        client.generate(token_ids=[0, VOCAB_SIZE - 1], max_tokens=1, **values)
    assert replica.requests[0].sampling == Sampling(**values)


def test_an_empty_prompt_needs_a_tokenizer_that_adds_bos(drive):
    with drive() as (client, replica):
        client.generate("", max_tokens=1)
    assert replica.requests[0].token_ids == [BOS]
    bare = toy_tokenizer()
    bare.post_processor = None
    with drive(files={"tokenizer.json": bare.to_str()}) as (client, _), status("INVALID_ARGUMENT", "prompt has no"):
        client.generate("")


def test_a_token_that_only_the_tokenizer_has_is_refused(drive):
    larger = toy_tokenizer()
    larger.add_tokens([f"[{index}]" for index in range(100)])
    with drive(files={"tokenizer.json": larger.to_str()}) as (client, _), status("INVALID_ARGUMENT", "prompt has the"):
        client.generate("[99]")


def test_prompt_and_output_must_fit_the_context(drive):
    with drive(context=64) as (client, _):
        result = client.generate(token_ids=[5] * 60, max_tokens=4)
        assert (len(result.token_ids), result.finish_reason, result.prompt_tokens) == (4, "length", 60)
        for length in (61, 64):
            with status("INVALID_ARGUMENT", "the context is 64"):
                client.generate(token_ids=[5] * length, max_tokens=4)
        assert len(client.generate(token_ids=[5] * 50).token_ids) == 14
        with status("INVALID_ARGUMENT", "the context is 64"):
            client.generate(token_ids=[5] * 64)
        assert len(client.score(token_ids=[5] * 64).logprobs) == 63


def test_what_the_pool_can_never_hold_is_refused_at_once(drive):
    with drive(capacity=512) as (client, replica):
        with status("RESOURCE_EXHAUSTED", "512"):
            client.generate(token_ids=[5] * 500, max_tokens=50)
        assert replica.requests == []
        assert len(client.generate(token_ids=[5] * 500).token_ids) == 12


def test_zero_is_not_unset(drive):
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
    with drive(files={"generation_config.json": {"do_sample": True, **defaults}}) as (client, replica):
        client.generate("a", max_tokens=1, temperature=0, seed=0, top_k=0, min_p=0, logprobs=0)
        client.generate("a", max_tokens=1)
        client.generate("a", max_tokens=1, temperature=None, seed=None)
    zero, unset, again = (request.sampling for request in replica.requests)
    assert zero == Sampling(top_p=0.9, repetition_penalty=1.1, logprobs=0)
    assert unset == Sampling(**defaults, seed=unset.seed)
    assert again == Sampling(**defaults, seed=again.seed)
    assert len({0, unset.seed, again.seed}) == 3


def test_choices_get_distinct_repeatable_seeds(drive):
    with drive() as (client, replica):
        for seed in (7, 7, 8):
            client.generate("a", max_tokens=1, n=3, seed=seed)
    seeds = [request.sampling.seed for request in replica.requests]
    assert seeds[0] == 7
    assert seeds[:3] == seeds[3:6]
    assert len(set(seeds)) == 6


def test_every_source_of_end_of_sequence_ids_counts(drive):
    files = {"generation_config.json": {"eos_token_id": [7, 8]}, "config.json": {"eos_token_id": 9}}
    with drive(files=files) as (client, replica):
        client.generate("a", max_tokens=1, stop_token_ids=[10])
        client.generate("a", max_tokens=1, stop_token_ids=[10], ignore_eos=True)
    assert [request.stop_token_ids for request in replica.requests] == [{EOS, 7, 8, 9, 10}, {10}]


def test_without_a_tokenizer_only_ids_are_served(drive):
    with drive(files={"tokenizer.json": None}) as (client, _):
        result = client.generate(token_ids=[5], max_tokens=2)
        assert (result.text, len(result.token_ids), client.model_info().has_tokenizer) == ("", 2, False)
        for request in ({"prompt": "a"}, {"messages": CHAT}, {"token_ids": [5], "stop": "a"}):
            with status("INVALID_ARGUMENT", "needs a tokenizer"):
                client.generate(**request)


@pytest.mark.parametrize(("files", "limit"), [({}, len(PIECES)), ({"tokenizer.json": None}, VOCAB_SIZE)])
def test_ranks_are_told_where_the_tokenizer_ends(tmp_path, files, limit):
    assert toy_model(tmp_path, files).token_limit == limit
