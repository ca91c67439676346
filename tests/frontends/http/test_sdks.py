"""OpenAI's and Anthropic's own clients, which here check every reply against their types."""

import json

import pytest

from tests.frontends.http.served import HELLO, served
from tests.support import syntaxes

anthropic, openai = pytest.importorskip("anthropic"), pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")

FUNCTION = syntaxes.WEATHER["function"]
CALLS = [("get_weather", {"city": "Córk 🦩", "days": 2}), ("get_weather", {"city": "Oslo"})]
THOUGHT, WORDS, TYPED = "The user wants the weather.", "Let me look.", {"city": "Cork", "rain": True}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


class Forecast(pydantic.BaseModel):
    city: str
    rain: bool


@pytest.fixture(scope="module")
def shared(host, tmp_path_factory):
    with served(host, tmp_path_factory.mktemp("hermes"), syntaxes.files("hermes"), burst=3) as state:
        options = {"api_key": "one", "max_retries": 0, "timeout": 30, "_strict_response_validation": True}
        state.openai = openai.OpenAI(base_url=f"{state.url}/v1", **options)
        state.anthropic = anthropic.Anthropic(base_url=state.url, **options)
        yield state


@pytest.fixture
def model(shared):
    """It thinks, speaks and calls two tools."""
    shared.say(syntaxes.reply("hermes", THOUGHT, WORDS, CALLS))
    return shared


def answer_typed(model):
    model.say(syntaxes.reply("hermes", "Wet.", json.dumps(TYPED)))


def assert_the_loop_reached_the_model(model):
    """The second prompt is the first, the model's own words and the results."""
    first, second = (model.encoder.decode(each.token_ids) for each in model.replica.requests[-2:])
    results = "".join(f"<|turn|>tool:{arguments['city']}{syntaxes.END}" for _, arguments in CALLS)
    assert second == f"{first}{syntaxes.reply('hermes', THOUGHT, WORDS, CALLS)}{results}<|turn|>assistant="
    assert any('"rain"' in part.text for part in model.last.constraint.parts)


@streamed_or_not
def test_chat_completions_run_a_tool_loop_to_a_typed_reply(model, stream):
    def call(**fields):
        fields |= {"model": "toy", "messages": history, "tools": [tool]}
        if not stream:
            return model.openai.chat.completions.parse(**fields).choices[0]
        with model.openai.chat.completions.stream(**fields) as events:
            return events.get_final_completion().choices[0]

    history, tool = list(HELLO), {"type": "function", "function": FUNCTION | {"strict": True}}
    choice = call()
    message = choice.message
    assert (choice.finish_reason, message.reasoning_content, message.content) == ("tool_calls", THOUGHT, WORDS)
    assert [(each.function.name, each.function.parsed_arguments) for each in message.tool_calls] == CALLS
    assert len({each.id for each in message.tool_calls}) == 2
    history.append(message)
    for each in message.tool_calls:
        history.append({"role": "tool", "tool_call_id": each.id, "content": each.function.parsed_arguments["city"]})
    answer_typed(model)
    assert call(response_format=Forecast).message.parsed == Forecast(**TYPED)
    assert_the_loop_reached_the_model(model)


@streamed_or_not
def test_responses_run_a_tool_loop_to_a_typed_reply(model, stream):
    def call(**fields):
        fields |= {"model": "toy", "input": history, "instructions": "Be brief.", "store": False}
        fields["tools"] = [{"type": "function", "strict": False, **FUNCTION}]
        if not stream:
            return model.openai.responses.parse(**fields)
        with model.openai.responses.stream(**fields) as events:
            seen = list(events)
            assert [event.sequence_number for event in seen] == list(range(len(seen)))
            final = events.get_final_response()
        done = [event.item for event in seen if event.type == "response.output_item.done"]
        assert [(item.id, item.status) for item in done] == [(item.id, "completed") for item in final.output]
        return final

    history = list(HELLO)
    response = call()
    thought, _, *calls = response.output
    assert (response.status, thought.content[0].text, response.output_text) == ("completed", THOUGHT, WORDS)
    assert [(each.name, json.loads(each.arguments)) for each in calls] == CALLS
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    history += [item.model_dump(warnings=False) for item in response.output]
    for each in calls:
        history.append(
            {"type": "function_call_output", "call_id": each.call_id, "output": json.loads(each.arguments)["city"]}
        )
    answer_typed(model)
    assert call(text_format=Forecast).output_parsed == Forecast(**TYPED)
    assert_the_loop_reached_the_model(model)


@streamed_or_not
def test_messages_run_a_tool_loop_to_a_typed_reply(model, stream):
    def call(**fields):
        fields |= {"model": "toy", "messages": history, "max_tokens": 999, "tools": [tool]}
        fields["system"] = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        if not stream:
            return model.anthropic.messages.parse(**fields)
        with model.anthropic.messages.stream(**fields) as events:
            return events.get_final_message()

    history, tool = list(HELLO), {"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}
    message = call()
    thought, words, *calls = message.content
    assert (message.stop_reason, thought.thinking, words.text) == ("tool_use", THOUGHT, WORDS)
    assert [(each.name, each.input) for each in calls] == CALLS
    counted = model.anthropic.messages.count_tokens(model="toy", messages=history, tools=[tool], system="Be brief.")
    assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": each.input["city"]} for each in calls]
    history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    answer_typed(model)
    assert call(output_format=Forecast).parsed_output == Forecast(**TYPED)
    assert_the_loop_reached_the_model(model)


@streamed_or_not
def test_a_call_cut_by_max_tokens_is_reported_as_cut(model, stream):
    cut = len(model.encoder.tokenizer.encode(syntaxes.reply("hermes", THOUGHT, WORDS, CALLS).partition("rk")[0]).ids)
    tools = [{"type": "function", "strict": False, **FUNCTION}]
    reply = model.openai.responses.create(model="toy", input="Hi", tools=tools, max_output_tokens=cut, stream=stream)
    response = list(reply)[-1].response if stream else reply
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[-1].status, response.output[-1].arguments) == ("incomplete", '{"city": "Có')
    tools = [{"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}]
    reply = model.anthropic.messages.create(model="toy", messages=HELLO, tools=tools, max_tokens=cut, stream=stream)
    assert (list(reply)[-2].delta if stream else reply).stop_reason == "max_tokens"


def test_messages_take_stops_a_prefill_and_the_thinking_switch(model):
    def create(messages=HELLO, **fields):
        message = model.anthropic.messages.create(model="toy", messages=messages, max_tokens=999, **fields)
        return message, model.encoder.decode(model.last.token_ids)

    message, _ = create(stop_sequences=["look"], thinking={"type": "adaptive", "display": "omitted"})
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "look")
    assert (message.content[0].thinking, message.content[1].text.strip()) == ("", "Let me")
    assert create(thinking={"type": "disabled"})[1].endswith("<think></think>")
    assert create([*HELLO, {"role": "assistant", "content": "Well,"}])[1].endswith("<|turn|>assistant:Well,")
    assert "effort:low" in create(output_config={"effort": "low"})[1]
    create(thinking={"type": "enabled", "budget_tokens": 123})
    assert model.last.constraint.budget.tokens == 123


def test_both_clients_list_models_and_raise_their_own_errors(model):
    assert [each.id for each in model.openai.models.list()] == [each.id for each in model.anthropic.models.list()]
    assert model.anthropic.models.retrieve("toy").max_input_tokens == model.openai.models.retrieve("toy").max_model_len
    for sdk, create in [(openai, model.openai.chat.completions.create), (anthropic, model.anthropic.messages.create)]:
        with pytest.raises(sdk.NotFoundError, match="other"):
            create(model="other", messages=HELLO, max_tokens=1)
        with pytest.raises(sdk.BadRequestError, match="4096"):
            create(model="toy", messages=HELLO, max_tokens=4096, stream=True)
