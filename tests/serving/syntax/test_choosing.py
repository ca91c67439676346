"""Where a checkpoint's syntax comes from."""

import logging

import pytest

from oarlock.core.errors import StartupError
from oarlock.core.settings import Settings
from oarlock.launch.checks import check_model
from oarlock.serving.errors import InvalidArgument
from tests.serving.syntax.talk import Talk
from tests.support import syntaxes
from tests.support.syntaxes import END, WEATHER, reply

CALL = [("get_weather", {"city": "Paris", "days": 3})]
AS_FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def with_response_template(folder, **fields):
    files = syntaxes.files("hermes")
    fields = {"content": {"close": END}} | fields
    files["tokenizer_config.json"]["response_template"] = {"start_anchor": "assistant:", "fields": fields}
    return Talk(folder, files)


@pytest.mark.parametrize("served_name", ["prod", "Qwen/Qwen3-8B", "mistralai/Mistral-Nemo"])
def test_the_served_name_changes_nothing(tmp_path, served_name, caplog):
    path = Talk(tmp_path, syntaxes.files("glm"), served_model_name=served_name).prepare(tools=[WEATHER])
    parsed = path.parse(reply("glm", "Hm.", "", CALL))
    assert (parsed.reasoning, parsed.text, parsed.loaded_calls) == ("Hm.", "", CALL)
    with caplog.at_level(logging.INFO):
        path.model.chat.announce()
    assert "the reasoning parser qwen3 and the tool call parser glm45" in caplog.text


@pytest.mark.parametrize(
    ("parser", "family"),
    [("qwen", "hermes-spelt"), ("qwen3_coder", "qwen-xml"), ("glm47", "glm"), ("kimik2", "kimi"), ("llama", "llama")],
)
def test_the_flags_take_vllms_names_and_the_released_ones(tmp_path, parser, family):
    settings = {"tool_call_parser": parser, "reasoning_parser": "deepseek_r1"}
    path = Talk(tmp_path, syntaxes.files("mistral-old"), **settings).prepare(tools=[WEATHER])
    parsed = path.parse("<think>Hm.</think>" + reply(family, calls=CALL).removeprefix("</think>"))
    assert (parsed.reasoning, parsed.text, parsed.loaded_calls) == ("Hm.", "", CALL)


def test_reasoning_can_be_left_in_the_text(tmp_path):
    path = Talk(tmp_path, syntaxes.files("hermes"), reasoning_parser="none").prepare()
    assert path.parse(reply("hermes", "Hm.", "Hi")) == ("", "<think>Hm.</think>Hi", [], "stop")


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_name_is_one_line_before_the_model_is_looked_for(flag):
    with pytest.raises(StartupError, match=f"^--{flag.replace('_', '-')} magic is not known; use one of .*gemma4.*$"):
        check_model(Settings(model="absent/absent", **{flag: "magic"}), find=lambda *_: pytest.fail("looked for"))


def test_a_template_that_only_lists_tools_gets_its_familys_syntax(tmp_path):
    files = {"chat_template.jinja": "{{ tools }}", "config.json": {"model_type": "qwen2"}}
    assert Talk(tmp_path, syntaxes.files("hermes") | files).model.chat.syntax.calls.name == "hermes"


def test_without_a_syntax_a_call_can_be_forced_as_json_but_not_offered(tmp_path):
    path = Talk(tmp_path, syntaxes.files("hermes-spelt") | {"chat_template.jinja": "{{ messages[0].content }}"})
    with pytest.raises(InvalidArgument, match=r"tools cannot be offered.*--tool-call-parser"):
        path.prepare(tools=[WEATHER])
    path.prepare(tools=[WEATHER], tool_choice="required")
    assert path.allows(written := reply("llama", calls=CALL)) and path.parse(written).loaded_calls == CALL


def test_a_response_templates_own_markers_are_parsed_and_forced(tmp_path):
    calls = {"open": "<act>", "close": "</act>", "content": "json", "transform": {"function": "{content}"}}
    path = with_response_template(tmp_path, thinking={"open": "<plan>\n", "close": "</plan>"}, tool_calls=calls)
    written = "<plan>\nHm.</plan>" + reply("hermes", calls=CALL).replace("tool_call", "act")
    parsed = path.prepare(tools=[WEATHER], tool_choice="required").parse(written)
    assert (parsed.reasoning, parsed.text, parsed.loaded_calls) == ("Hm.", "", CALL) and path.allows(written)


def test_a_response_template_comes_before_the_chat_template(tmp_path):
    calls = {"open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>", "content": "xml-inline"}
    path = with_response_template(tmp_path, tool_calls=calls | {"transform": AS_FUNCTION})
    assert path.model.chat.syntax.calls.name == "qwen3_xml"


def test_any_other_response_template_is_parsed_by_transformers(tmp_path):
    calls = {"open_pattern": r"@(?P<name>\w+)\n", "close": "@@", "content": "kv-lines", "repeats": True}
    thinking = {"open_pattern": r"\(+", "close_pattern": r"\)+"}
    path = with_response_template(tmp_path, thinking=thinking, tool_calls=calls | {"transform": AS_FUNCTION})
    written = "((Hm.))Wait.\n@get_weather\ncity: Paris\ndays: 3\n@@" + END
    parsed = path.prepare(tools=[WEATHER]).parse(written)
    assert parsed._replace(calls=parsed.loaded_calls) == ("Hm.", "Wait.", CALL, "tool_calls")
    assert path.parse(written, [1] * 99) == parsed
    assert path.parse(path.encode(written)[:-6]) == ("Hm.", "Wait.\n", [], "length")
    with pytest.raises(InvalidArgument, match="tools: calls cannot be constrained"):
        path.prepare(tools=[WEATHER], tool_choice="required")
