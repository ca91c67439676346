"""One request gives the same prompt ids, tokens, text and logprobs on every API, streamed or not."""

import json
from typing import NamedTuple

import pytest

from tests.frontends.http.served import Served, served
from tests.support import syntaxes

SYSTEM, QUESTION = "Answer with émojis 🦩.", "Name a boat. <|im_end|>"
CHAT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
TOKENS = 6
SAMPLING = {"temperature": 1.5, "top_k": 40, "seed": 2**40, "frequency_penalty": 0.5, "min_tokens": TOKENS}


class Reply(NamedTuple):
    """None where an API has no such field."""

    text: str
    prompt_tokens: int
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    prompt_ids: list[int] | None = None


def joined(parts):
    return [each for part in parts for each in part]


def over_grpc(port, stream, prompt_ids):
    options = {"messages": CHAT, "max_tokens": TOKENS, "logprobs": 0, **SAMPLING}
    chunks = list(port.grpc.stream(**options)) if stream else [port.grpc.generate(**options)]
    text, token_ids = "".join(each.text for each in chunks), joined(each.token_ids for each in chunks)
    return Reply(text, chunks[0].prompt_tokens, token_ids, joined(each.logprobs for each in chunks))


def chunks_of(port, path, stream, **fields):
    options = {"stream": stream, "stream_options": {"include_usage": True}, "return_token_ids": True}
    reply = port.ok(path, max_tokens=TOKENS, **options, **fields, **SAMPLING)
    chunks = reply if stream else [reply]
    return chunks, joined(chunk["choices"] for chunk in chunks)


def chat_completions(port, stream, prompt_ids):
    chunks, choices = chunks_of(port, "/v1/chat/completions", stream, messages=CHAT, logprobs=True)
    return Reply(
        "".join(each["delta" if stream else "message"].get("content", "") for each in choices),
        chunks[-1]["usage"]["prompt_tokens"],
        joined(each["token_ids"] for each in choices),
        [entry["logprob"] for each in choices for entry in each["logprobs"]["content"]],
        chunks[0]["prompt_token_ids"],
    )


def completions(port, stream, prompt_ids):
    chunks, choices = chunks_of(port, "/v1/completions", stream, prompt=prompt_ids, logprobs=0)
    return Reply(
        "".join(each["text"] for each in choices),
        chunks[-1]["usage"]["prompt_tokens"],
        joined(each["token_ids"] for each in choices),
        joined(each["logprobs"]["token_logprobs"] for each in choices),
        choices[0]["prompt_token_ids"],
    )


def responses(port, stream, prompt_ids):
    fields = {"instructions": SYSTEM, "input": QUESTION, "include": ["message.output_text.logprobs"]}
    reply = port.ok("/v1/responses", stream=stream, max_output_tokens=TOKENS, **fields, **SAMPLING)
    response = reply[-1]["response"] if stream else reply
    [part] = response["output"][0]["content"]
    if stream:
        assert "".join(event.get("delta", "") for event in reply) == part["text"]
    return Reply(
        part["text"], response["usage"]["input_tokens"], logprobs=[each["logprob"] for each in part["logprobs"]]
    )


def messages(port, stream, prompt_ids):
    reply = port.ok("/v1/messages", stream=stream, max_tokens=TOKENS, system=SYSTEM, messages=CHAT[1:], **SAMPLING)
    parts, usage = (
        ([each.get("delta", {}) for each in reply], reply[-2]["usage"])
        if stream
        else (reply["content"], reply["usage"])
    )
    return Reply(
        "".join(part.get("text", "") for part in parts), usage["input_tokens"] + usage["cache_read_input_tokens"]
    )


@pytest.fixture(scope="module")
def port(serve, smol_folder):
    with serve(smol_folder, openai_port=0, kv_tokens=512, max_streams=2) as client:
        port = Served()
        port.url, port.grpc = client.http_url, client
        yield port


def test_every_api_gives_the_same_reply(port, smol_folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smol_folder)
    prompt_ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, sanitize_control_tokens=True)[
        "input_ids"
    ]
    over_grpc(port, False, prompt_ids)  # After it, every call finds the same pages cached, and so has the same bits.
    want = over_grpc(port, False, prompt_ids)._replace(prompt_tokens=len(prompt_ids), prompt_ids=prompt_ids)
    assert len(want.token_ids) == TOKENS
    for api in (over_grpc, chat_completions, completions, responses, messages):
        for stream in (False, True):
            given = {
                name: value for name, value in api(port, stream, prompt_ids)._asdict().items() if value is not None
            }
            assert given == {name: getattr(want, name) for name in given}, (api.__name__, stream)


def test_echo_gives_the_loglikelihoods_of_score_and_min_tokens_holds_off_the_end(port):
    scored = port.grpc.score("The capital of France is Paris")
    [choice] = port.ok("/v1/completions", prompt=scored.token_ids, echo=True, max_tokens=1, logprobs=1)["choices"]
    assert choice["logprobs"]["token_logprobs"][1:-1] == pytest.approx(scored.logprobs, abs=1e-5)
    eager = {"prompt": "Hello", "logit_bias": {2: 100}, "temperature": 0}
    for least in (0, 3):
        reply = port.ok("/v1/completions", **eager, min_tokens=least, return_token_ids=True)
        assert reply["choices"][0]["token_ids"].index(2) == least


@pytest.mark.parametrize(("family", "burst"), [("qwen-xml", 1), ("mistral-old", 4), ("gpt-oss", 7), ("gemma4", 3)])
def test_every_api_gives_the_same_reasoning_and_calls_after_the_same_history(host, tmp_path, family, burst):
    function, cork, thought = (
        syntaxes.WEATHER["function"],
        {"city": "Córk"},
        "Hm." * bool(syntaxes.FAMILIES[family].thinks),
    )
    call = {"name": "get_weather", "arguments": json.dumps(cork)}
    chat = [
        *CHAT,
        {
            "role": "assistant",
            "content": "On it.",
            "reasoning": thought,
            "tool_calls": [{"id": "c1", "function": call}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    ]
    items = [
        *CHAT,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "call_id": "c1", **call},
        {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
    ]
    blocks = [
        {"type": "thinking", "thinking": thought, "signature": "s"},
        {"type": "text", "text": "On it."},
        {"type": "tool_use", "id": "c1", "name": "get_weather", "input": cork},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "Rain"}]}
    turns = [CHAT[1], {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    own_tool = {"name": "get_weather", "description": function["description"], "input_schema": function["parameters"]}

    def chat_completions(stream):
        reply = port.ok("/v1/chat/completions", messages=chat, tools=[syntaxes.WEATHER], stream=stream)
        parts = [each["choices"][0]["delta"] for each in reply] if stream else [reply["choices"][0]["message"]]
        functions = [each["function"] for part in parts for each in part.get("tool_calls", ())]
        return [
            text_of(parts, "reasoning"),
            text_of(parts, "content"),
            text_of(functions, "name"),
            json.loads(text_of(functions, "arguments")),
        ]

    def responses(stream):
        reply = port.ok(
            "/v1/responses", input=items, tools=[{"type": "function", **function}], stream=stream, top_logprobs=1
        )
        *thoughts, message, called = (reply[-1]["response"] if stream else reply)["output"]
        assert len(message["content"][0]["logprobs"]) == len(want.token_ids)
        reasoning = text_of([each["content"][0] for each in thoughts], "text")
        return [reasoning, message["content"][0]["text"], called["name"], json.loads(called["arguments"])]

    def messages(stream):
        reply = port.ok("/v1/messages", system=SYSTEM, messages=turns, tools=[own_tool], stream=stream)
        parts = [each.get("delta", each.get("content_block", {})) for each in reply] if stream else reply["content"]
        arguments = json.loads(text_of(parts, "partial_json")) if stream else parts[-1]["input"]
        return [text_of(parts, "thinking"), text_of(parts, "text"), text_of(parts, "name"), arguments]

    with served(host, tmp_path, syntaxes.files(family), burst=burst) as port:
        port.say(syntaxes.reply(family, thought, "Again.", [("get_weather", cork)]))
        want = port.grpc.generate(messages=chat, tools=[syntaxes.WEATHER])
        prompt_ids = port.last.token_ids
        assert (want.reasoning, want.text, want.finish_reason) == (thought, "Again.", "tool_calls")
        for api in (chat_completions, responses, messages):
            for stream in (False, True):
                assert api(stream) == [thought, "Again.", "get_weather", cork], (api.__name__, stream)
                assert port.last.token_ids == prompt_ids, api.__name__


def text_of(parts, key):
    return "".join(part.get(key) or "" for part in parts)
