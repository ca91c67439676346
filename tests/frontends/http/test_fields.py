"""Every field is honoured, harmless, or refused by name."""

import random
import re

import pytest

from oarlock.core.requests import Constraint
from tests.frontends.http.served import BODIES, HELLO, served

CHAT, TEXT, RESPONSES, MESSAGES = BODIES
every_api = pytest.mark.parametrize("path", BODIES)


@every_api
def test_sampling_reaches_the_replica_as_it_does_over_grpc(toy, path):
    sampling = {"temperature": 2.5, "top_k": 0, "top_p": 0.3, "min_p": 0.1, "repetition_penalty": 1.25}
    sampling |= {"presence_penalty": 3, "frequency_penalty": -3, "logit_bias": {5: 2.5}, "min_tokens": 1}
    sampling |= {"stop_token_ids": [7], "priority": -4, "cache_salt": "s", "stop": list("12345")}
    for seed in (2**31 + 5, 3 * 10**9, 2**40, 2**64 - 1):
        toy.grpc.generate(messages=HELLO, adapter="tuned", seed=seed, **sampling)
        want = toy.last
        toy.ok(path, model="tuned", seed=seed, **sampling)
        for field in ("sampling", "stop_token_ids", "priority", "cache_salt", "adapter", "client"):
            assert getattr(toy.last, field) == getattr(want, field)
        assert toy.last.sampling.seed == seed and toy.replica.adapters[toy.last.adapter] == b"weights"


def test_vllms_spellings_and_the_limits_of_our_own_api(toy):
    toy.ok(CHAT, seed=-1, top_k=-1, stop="", max_tokens=99.0)
    assert (toy.last.sampling.seed, toy.last.sampling.top_k, toy.last.max_tokens) == (2**64 - 1, 0, 99)
    assert [choice["index"] for choice in toy.ok(CHAT, n=11)["choices"]] == list(range(11))
    for field, value in [("n", 129), ("n", 0), ("seed", 2**64), ("temperature", -1), ("stop", ["a"] * 65)]:
        assert field in toy.refusal(CHAT, **{field: value})


def test_tenants_share_no_prefix(toy):
    for key in ("one", "two"):
        toy.ok(CHAT, key=key)
    assert toy.last.cache_salt != toy.replica.requests[-2].cache_salt


@every_api
def test_what_is_not_honoured_is_refused_by_name(toy, path):
    before = len(toy.replica.requests)
    for field, value in {
        "truncate_prompt_tokens": 2,
        "kv_transfer_params": {"do_remote_decode": True},
        "bad_words": ["a"],
        "allowed_token_ids": [5],
        "best_of": 2,
        "use_beam_search": True,
        "suffix": "end",
        "guided_regex": "a",
        "chat_template": "{{ 1 }}",
        "temprature": 0,
        "temperature": "warm",
        "logit_bias": {"word": 1},
        "structured_outputs": {"whitespace_pattern": " "},
    }.items():
        assert field in toy.refusal(path, **{field: value})
    assert len(toy.replica.requests) == before


@pytest.mark.parametrize(
    ("path", "words", "fields"),
    [
        (CHAT, "echo", {"echo": True}),
        (CHAT, "use tools", {"functions": [{"name": "f"}]}),
        (CHAT, "modalities", {"modalities": ["text", "audio"]}),
        (CHAT, "top_logprobs", {"top_logprobs": 2}),
        (CHAT, "response_format has no schema", {"response_format": {"type": "json_schema"}}),
        (CHAT, "response_format.type", {"response_format": {"type": "xml"}}),
        (CHAT, "cannot be used with", {"structured_outputs": {"json": {}}, "response_format": {"type": "json_object"}}),
        (CHAT, "tool_choice", {"tool_choice": {"type": "custom"}}),
        (CHAT, "messages[0] has no content", {"messages": [{"role": "user", "contents": "Hi"}]}),
        (RESPONSES, "input[0] has no content", {"input": [{"role": "user"}]}),
        (CHAT, "messages is empty", {"messages": []}),
        (CHAT, "messages[1]: Object missing", {"messages": [*HELLO, {}]}),
        (
            CHAT,
            "messages[0].content[0]: type='image_url'",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        ),
        (TEXT, "prompt", {"prompt": ["a", 1]}),
        (TEXT, "prompt", {"prompt": [[1], []]}),
        (TEXT, "prompt has 129", {"prompt": ["a"] * 129}),
        (RESPONSES, "previous_response_id is not supported; the server stores", {"previous_response_id": "resp_1"}),
        (RESPONSES, "store", {"store": True}),
        (RESPONSES, "conversation", {"conversation": "conv_1"}),
        (RESPONSES, "background", {"background": True}),
        (RESPONSES, "truncation", {"truncation": "auto"}),
        (RESPONSES, "n is not", {"n": 2}),
        (RESPONSES, "text.verbosity", {"text": {"verbosity": "low"}}),
        (RESPONSES, "item_reference", {"input": [{"id": "msg_1"}]}),
        (RESPONSES, "tools[0]: type='web_search'", {"tools": [{"type": "web_search"}]}),
        (MESSAGES, "type='image'", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}),
        (MESSAGES, "tools[0]: type='bash_20250124'", {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
        (MESSAGES, "context_management", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
    ],
)
def test_each_apis_own_refusals(toy, path, words, fields):
    assert words in toy.refusal(path, fields)


@every_api
def test_metadata_nulls_and_neutral_values_change_nothing(toy, path):
    toy.ok(path, seed=1)
    plain = toy.last
    extra = {"user": "u", "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k", "best_of": 1}
    toy.ok(path, extra | dict.fromkeys(["stop", "tools", "audio", "temperature", "stream"]), seed=1, n=1)
    assert (toy.last.token_ids, toy.last.sampling) == (plain.token_ids, plain.sampling)


@every_api
def test_structured_outputs_become_constraints(toy, path):
    for given, constraint in [
        ({"json": {"const": 1}}, Constraint("json_schema", '{"const":1}')),
        ({"regex": "a+"}, Constraint("regex", "a+")),
        ({"choice": ["a"]}, Constraint("choices", '["a"]')),
        ({"grammar": "g"}, Constraint("grammar", "g")),
    ]:
        toy.ok(path, structured_outputs=given)
        assert toy.last.constraint == constraint


def test_each_apis_response_format_is_the_same_constraint(toy):
    schema = {"type": "object", "properties": {"b": {}, "a": {}}}
    flat = {"type": "json_schema", "schema": schema}
    nested = {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}
    for path, fields in zip(
        BODIES, [nested, nested, {"text": {"format": flat}}, {"output_config": {"format": flat}}], strict=True
    ):
        toy.ok(path, fields)
        assert toy.last.constraint == Constraint("json_schema", '{"type":"object","properties":{"b":{},"a":{}}}')


@pytest.mark.parametrize("capacity", [4096, 64])
def test_a_prompt_that_fits_only_without_max_tokens_gets_the_usual_error(host, tmp_path, capacity):
    with served(host, tmp_path, capacity=capacity) as toy:
        for path, field in [(CHAT, "max_tokens"), (TEXT, "max_tokens"), (RESPONSES, "max_output_tokens")]:
            status, reply = toy.post(path, {field: capacity - 1}, stream=True)
            assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
            assert reply["error"]["message"].startswith(f"This model's maximum context length is {capacity} tokens")
        assert toy.refusal(MESSAGES, max_tokens=capacity - 1).startswith("prompt is too long")
        assert "maximum context length" in toy.refusal(TEXT, prompt="a" * 10**5)


def _mutated(value, pick):
    """With one value somewhere in it replaced."""
    if isinstance(value, dict | list) and value and pick.random() < 0.85:
        key = pick.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[key] = _mutated(value[key], pick)
        return copy
    return pick.choice([None, True, 0, -1, 2**70, 1.5, "", "a", [], [None], [[]], [{}], {}, {"type": []}, {"a": None}])


def test_no_malformed_body_is_a_server_error(toy, caplog):
    text, schema = [{"type": "text", "text": "a"}], {"type": "object"}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    shared = {"model": "toy", "stream": False, "seed": 1, "top_k": 1, "stop": ["x"], "logit_bias": {"1": 1}}
    bodies = {
        CHAT: {
            "messages": [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": [call]}],
            "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [call]}},
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
            "chat_template_kwargs": {"a": 1},
            "documents": [{"text": "a"}],
            "n": 2,
        },
        TEXT: {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1, "max_tokens": 1, "prompt_logprobs": 1, "n": 1},
        RESPONSES: {
            "input": [
                {"role": "user", "content": text},
                {"type": "reasoning", "summary": text},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": text},
            ],
            "tools": [{"type": "function", "name": "f", "parameters": schema}],
            "reasoning": {"effort": "low"},
        },
        MESSAGES: {
            "system": text,
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": text}]},
            ],
            "tools": [{"name": "f", "input_schema": schema}],
            "thinking": {"type": "enabled", "budget_tokens": 5},
        },
    }
    pick = random.Random(0)
    for path, body in bodies.items():
        for _ in range(100):
            mutant = _mutated(body | dict([pick.choice(list(shared.items()))]), pick)
            status, reply = toy.post(path, mutant if isinstance(mutant, dict) else repr(mutant).encode())
            assert status in (200, 400, 404), (mutant, reply)
    assert not re.search("Traceback", caplog.text)
