"""Reasoning and tool calls through the whole server, from a checkpoint that is scripted to write them."""

import json

import grpc
import jsonschema
import pytest
import torch
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.serving.expect import status
from tests.support.scripted import write_scripted
from tests.support.syntaxes import END, FAMILIES, WEATHER, reply

ASK = [{"role": "user", "content": "Rain?"}]
ARGUMENTS = {"city": "Tromsø 🌧", "days": 2}
SCHEMA = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
SCHEMA |= {"additionalProperties": False}


def call_in(name):
    return reply(name, "Look it up.", calls=[("get_weather", ARGUMENTS)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    answer = reply("gemma4", "", '{"wet": true}')
    return write_scripted(tmp_path_factory.mktemp("gemma"), "gemma4", call_in("gemma4"), after_results=answer)


@pytest.fixture(scope="module")
def client(serve, device, folder):
    with serve(folder, device=device, kv_tokens=4096, max_streams=4, step_tokens=256, speculation="always") as client:
        yield client


def test_a_tool_loop_ends_in_a_typed_reply(client):
    for options in ({}, {"tool_choice": "required"}, {"json_schema": SCHEMA}):
        first = client.generate(messages=ASK, tools=[WEATHER], **options)
        [call] = first.tool_calls
        assert (first.reasoning, first.text, first.finish_reason) == ("Look it up.", "", "tool_calls")
        assert (call.name, json.loads(call.arguments)) == ("get_weather", ARGUMENTS)
    history = [*ASK, first.message, {"role": "tool", "tool_call_id": call.id, "content": "All day."}]
    last = client.generate(messages=history, tools=[WEATHER], json_schema=SCHEMA)
    assert (last.text, last.tool_calls, last.finish_reason) == ('{"wet": true}', [], "stop")


def test_a_stream_adds_up_to_the_whole_reply(client):
    whole, chunks = client.generate(messages=ASK, tools=[WEATHER]), list(client.stream(messages=ASK, tools=[WEATHER]))
    pieces = [piece for chunk in chunks for piece in chunk.tool_calls]
    assert "".join(chunk.reasoning for chunk in chunks) == whole.reasoning
    assert sum(chunk.reasoning_tokens for chunk in chunks) == whole.reasoning_tokens
    assert "".join(piece.arguments for piece in pieces) == whole.tool_calls[0].arguments
    assert [piece.name for piece in pieces if piece.id] == ["get_weather"]


def test_a_model_that_would_write_something_else_is_held_to_the_request(client):
    typed = client.generate(messages=ASK, json_schema=SCHEMA, logit_bias={0: -100}, max_tokens=200)
    jsonschema.validate(json.loads(typed.text), SCHEMA)
    assert typed.reasoning == "Look it up."
    other = {"type": "function", "function": {"name": "now"}}
    forced = client.generate(messages=ASK, tools=[WEATHER, other], tool_choice="required", tool_names="now")
    assert [call.name for call in forced.tool_calls] == ["now"] and forced.reasoning == "Look it up."
    assert not client.generate(messages=ASK, tools=[WEATHER], tool_choice="none", max_tokens=50).tool_calls
    with status("INVALID_ARGUMENT", "tools[0] must be a JSON object"):
        client.generate(messages=ASK, tools=["get_weather"])


def test_vllms_service_takes_a_structural_tag_after_any_reasoning(client, folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tag = json.dumps({"type": "structural_tag", "format": {"type": "const_string", "value": "<|tool_call>x"}})
    texts = []
    with grpc.insecure_channel(client.address) as channel:
        for at_once in (False, True):
            sampling = {"structural_tag": tag, "temperature": 0, "grammar_from_first_token": at_once}
            request = vllm_engine_pb2.GenerateRequest(text="assistant:", sampling_params=sampling)
            [response] = vllm_engine_pb2_grpc.VllmEngineStub(channel).Generate(request)
            texts.append(tokenizer.decode(response.complete.output_ids[:], skip_special_tokens=False))
    assert texts == ["<|channel>thought\nLook it up.<channel|><|tool_call>x" + END, "<|tool_call>x" + END]


@pytest.mark.full
def test_the_budget_and_suppressed_tokens_hold_on_a_real_rank(serve, tmp_path):
    folder = write_scripted(tmp_path, "hermes", reply("hermes", "A</tool_call>B<tool_call>C", "Yes."))
    answer = Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("Yes.")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False, "suppress_tokens": [answer]}))
    with serve(folder, kv_tokens=4096) as client:
        results = [client.generate(messages=ASK, thinking_token_budget=budget) for budget in (None, 3, 0)]
        biased = client.generate(messages=ASK, logit_bias={answer: 100})
    assert [result.reasoning for result in results] == ["A</tool_call>B<tool_call>C", "A</tool_call>B", ""]
    assert all(answer not in result.token_ids for result in (*results, biased))


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_a_scripted_checkpoint_says_any_familys_syntax(tmp_path, name):
    folder = write_scripted(tmp_path, name, written := call_in(name))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    last, said = tokenizer.apply_chat_template(ASK, add_generation_prompt=True)["input_ids"][-1], []
    for _ in range(40):
        logits = model(torch.tensor([[last]])).logits[0, -1].float()
        logits -= model.generation_config.frequency_penalty * torch.bincount(
            torch.tensor(said, dtype=torch.long), minlength=len(logits)
        )
        said.append(last := int(logits.argmax()))
    assert tokenizer.decode(said).startswith(written)
