"""Histories and options reach a template in a form that it can take."""

import base64
import re

import pytest

from oarlock.serving.errors import InvalidArgument
from oarlock.serving.types import ChatMessage, ToolCall
from tests.serving.syntax.talk import Talk
from tests.support import syntaxes
from tests.support.syntaxes import END, WEATHER

ASK = ChatMessage("user", "Rain?")
TURNS = "{% for m in messages %}[{{ m.role }}:BODY]{% endfor %}"


def rendered(folder, template, settings=None, **fields):
    files = syntaxes.files("hermes") | {"chat_template.jinja": template}
    path = Talk(folder, files, **settings or {}).prepare(**fields)
    return path.encoder.decode(path.prompt.token_ids)


def loop(*calls, content="", reasoning=""):
    results = [ChatMessage("tool", f"re {call.id}", tool_call_id=call.id) for call in reversed(calls)]
    return [ASK, ChatMessage("assistant", content, reasoning, calls), *results]


def test_any_id_serves_a_template_that_demands_nine_characters(tmp_path):
    template = syntaxes.template("mistral-old").replace("{{ m.content }}", "{{ m.tool_call_id }}")
    text = rendered(tmp_path, template, messages=loop(ToolCall("call_0123456789abcdef", "f", "{}")))
    assert re.search(r'"id": "(\w{9})".*tool:\1<', text)


@pytest.mark.parametrize(
    ("arguments", "shown"), [("", "{}"), ("null", "{}"), ('{"a":"\\u00e9"}', "{'a': 'é'}"), ('{"a', '{"a')]
)
def test_arguments_arrive_as_an_object(tmp_path, arguments, shown):
    template = TURNS.replace(
        "BODY", "{{ m.content + '' }}{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}"
    )
    assert f"[assistant:{shown}]" in rendered(tmp_path, template, messages=loop(ToolCall("1", "f", arguments)))


def test_a_template_that_wants_arguments_as_text_and_a_null_content_gets_them(tmp_path):
    calls = (
        "{% if m.content is none %}{% for c in m.tool_calls %}{{ '=' + c.function.arguments }}{% endfor %}{% endif %}"
    )
    text = rendered(tmp_path, TURNS.replace("BODY", calls), messages=loop(ToolCall("1", "f", '{"a":1}')))
    assert '[assistant:={"a":1}]' in text


def test_a_template_that_writes_one_call_a_turn_loses_none(tmp_path):
    body = "{{ m.content }}{{ m.tool_calls[0].function.arguments.a if m.tool_calls }}"
    messages = loop(ToolCall("1", "f", '{"a": "x"}'), ToolCall("2", "f", '{"a": "y"}'))
    text = rendered(tmp_path, TURNS.replace("BODY", body), messages=messages)
    assert text == "[user:Rain?][assistant:y][tool:re 2][assistant:x][tool:re 1]"


@pytest.mark.parametrize("later", ["{{ raise_exception('first, please') }}", ""])
def test_instructions_that_a_template_would_refuse_or_drop_go_first(tmp_path, later):
    body = "{% if m.role == 'system' and not loop.first %}" + later + "{% else %}{{ m.content }}{% endif %}"
    messages = [ChatMessage("system", "A"), ASK, ChatMessage("developer", "B")]
    assert rendered(tmp_path, TURNS.replace("BODY", body), messages=messages) == "[system:A\n\nB][user:Rain?]"


def test_what_is_optional_is_filled_in_for_a_template_that_fails_without_it(tmp_path):
    template = (
        "{% for t in tools %}{{ t.function.description + '.' }}{{ t.function.parameters.properties }}{% endfor %}"
    )
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert rendered(tmp_path, template, {"tool_call_parser": "hermes"}, tools=tools) == ".{}"


def test_parts_of_text_are_joined_unless_the_template_takes_parts(tmp_path):
    takes = "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
    for body, parts, text in [
        ("{{ m.content }}", "ab", "a\nb"),
        (takes, "ab", "ab"),
        (takes, ["<|tu", "rn|>"], "<|tu\nrn|>"),
    ]:
        messages = [ChatMessage("user", list(parts))]
        assert rendered(tmp_path, TURNS.replace("BODY", body), messages=messages) == f"[user:{text}]"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "False False  calm"),
        ({"thinking": True}, "True True  calm"),
        ({"reasoning_effort": "high"}, "True True high calm"),
        ({"reasoning_effort": "none"}, "False False  calm"),
        ({"chat_template_kwargs": {"thinking": True, "mood": "keen"}}, "True True  keen"),
    ],
)
def test_a_request_overrides_the_servers_defaults(tmp_path, fields, text):
    defaults = {"default_chat_template_kwargs": '{"enable_thinking": false, "mood": "calm"}'}
    template = "{{ enable_thinking }} {{ thinking }} {{ reasoning_effort }} {{ mood }}"
    assert rendered(tmp_path, template, defaults, **fields) == text


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "tools", "conversations", "documents"])
def test_kwargs_cannot_replace_the_template_or_be_dropped(tmp_path, name):
    with pytest.raises(InvalidArgument, match=name):
        rendered(tmp_path, "a", chat_template_kwargs={name: "{{ 7 * 7 }}"})


def test_a_final_message_is_continued_as_text_or_as_reasoning(tmp_path):
    path = Talk(tmp_path, syntaxes.files("hermes"))
    for last, ending, written, parts in [
        (ChatMessage("assistant", "It is"), ":It is", "\n wet.", ("", "\n wet.")),
        (ChatMessage("assistant", reasoning="It is"), "<think>It is", "land.</think>No.", ("land.", "No.")),
    ]:
        path.prepare(messages=[ASK, last], continue_final_message=True)
        assert path.encoder.decode(path.prompt.token_ids).endswith(ending)
        assert path.parse(written + END)[:2] == parts


LISTED = '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "abcdef123"}]</s>'


@pytest.mark.parametrize(
    ("version", "text"),
    [
        (
            3,
            "<s>[AVAILABLE_TOOLS]…[INST]A\n\nRain?[/INST]" + LISTED,
        ),
        (13, "<s>[SYSTEM_PROMPT]A[/SYSTEM_PROMPT][AVAILABLE_TOOLS]…[INST]Rain?[/INST][TOOL_CALLS]f[ARGS]{}</s>"),
    ],
)
def test_a_folder_with_only_tekken_json_serves_text_and_tools(tmp_path, version, text):
    pieces = [bytes([byte]) for byte in range(256)] + [b"ai", b"Rai"]
    tekken = {
        "config": {"pattern": r" ?\w+|[^\w]", "default_num_special_tokens": 30, "version": f"v{version}"},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
    }
    if version > 3:
        names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]"]
        tekken["special_tokens"] = [{"rank": rank, "token_str": name} for rank, name in enumerate(names)]
    files = {"tokenizer.json": None, "tokenizer_config.json": None, "tekken.json": tekken}
    path = Talk(tmp_path, files | {"config.json": {"model_type": "mistral"}})
    assert path.prepare(prompt="Rain").prompt.token_ids == [1, 30 + 257, 30 + ord("n")] and path.model.eos_ids == {2}
    path.prepare(messages=[ChatMessage("system", "A"), *loop(ToolCall("abcdef123", "f", ""))], tools=[WEATHER])
    shown = re.sub(r"\[\{.type.*\[/AVAILABLE_TOOLS]", "…", path.encoder.decode(path.prompt.token_ids))
    assert shown.startswith(text) and path.prompt.token_ids.count(3) == 1
    written = text[text.index("[TOOL_CALLS]") :].replace('"f"', '"get_weather"').replace("f[", "get_weather[")
    path.prepare(tools=[{"function": {"name": "get_weather"}}], tool_choice="required")
    assert path.allows(written) and path.parse(written).loaded_calls == [("get_weather", {})]
