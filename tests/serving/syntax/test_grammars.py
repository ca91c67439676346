"""The grammar of a whole reply allows what the model's own template writes, and only what then parses validly."""

# ruff: noqa: E501
import json
import random
import re

import jsonschema
import pytest

from oarlock.core.schema import FORMAT_PATTERNS
from oarlock.serving.errors import InvalidArgument
from tests.serving.syntax.talk import tool
from tests.support.schemas import random_schema
from tests.support.syntaxes import END, FAMILIES, WEATHER, reply

families = pytest.mark.parametrize("name", FAMILIES)
thinkers = pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thinks])
PARIS = ("get_weather", {"city": "Paris, <1>\n", "days": 3})
SCHEMA = json.dumps({"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]})
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
RICH = tool(
    "rich",
    properties={
        "a": {"enum": ["<|turn|>", "x y", 3, None]},
        "b": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "c": {"$ref": "#/$defs/tree"},
        "d": {"type": "string", "pattern": "^[a-c]+$", "minLength": 2},
        "e": {"type": "number"},
    },
    required=["c"],
    **{"$defs": {"tree": {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "boolean"}]}}}},
)


@families
def test_a_forced_call_follows_the_reasoning_in_the_models_own_syntax(talk, name):
    path = talk(name).prepare(tools=[WEATHER, RICH, tool("now")], tool_choice="required")
    rich = [{"a": "x y", "b": "nullity", "c": [[], [True]], "d": "ab", "e": -1.5}, {"a": 3, "b": None, "c": []}]
    for reasoning in ("", "Is 1 < 2?\n"):
        for call in (PARIS, ("now", {}), *(("rich", arguments) for arguments in rich)):
            assert path.allows(reply(name, reasoning, calls=[call])), call
    assert path.allows(reply(name, calls=[PARIS, PARIS])) or not FAMILIES[name].parallel
    assert not path.allows(reply(name, "Hm", "Sunny."))
    for call in [("other", {}), ("get_weather", {}), ("get_weather", {"city": "a", "days": "x"})]:
        assert not path.allows(reply(name, calls=[call]))
    assert not path.allows(reply(name, calls=[("rich", {"c": [], "d": "a"})]))


@families
def test_a_named_tool_is_called_once(talk, name):
    fields = {"tool_choice": "required", "tool_names": ["now"], "parallel_tool_calls": False}
    path = talk(name).prepare(tools=[WEATHER, tool("now")], **fields)
    assert path.allows(reply(name, calls=[("now", {})]))
    assert not path.allows(reply(name, calls=[PARIS]))
    assert not path.allows(reply(name, calls=[("now", {})] * 2)) or name == "gpt-oss"  # Its first call ends the turn.


@pytest.mark.parametrize("name", ["hermes", "mistral-old", "gemma4", "gpt-oss", "glm", "qwen-xml", "deepseek-v3.2"])
def test_every_walk_of_a_forced_call_parses_to_valid_arguments(talk, name):
    for seed in range(12):
        pick = random.Random(seed)
        properties = {f"p{index}": random_schema(pick, depth=2) for index in range(3)}
        if name in ("qwen-xml", "deepseek-v3.2"):  # A random walk would never spell the tag that ends free text.
            properties = {key: {"type": "array", "items": each, "maxItems": 1} for key, each in properties.items()}
        properties["word"] = {"type": "string", "pattern": "^(1|true|a b)$"}
        chosen = tool("f", properties=properties, required=["p1"], additionalProperties=False)
        path = talk(name).prepare(tools=[chosen], tool_choice="required", parallel_tool_calls=False, thinking=False)
        parsed = path.parse(path.wander(pick))
        [(called, arguments)] = parsed.loaded_calls
        assert (called, parsed.text, parsed.finish) == ("f", "", "tool_calls")
        jsonschema.validate(arguments, chosen["function"]["parameters"])


@pytest.mark.parametrize("format", FORMAT_PATTERNS)
def test_formats_hold_in_bare_strings(talk, format):
    schema = {"type": "string", "format": format, "maxLength": 40}
    path = talk("gemma4").prepare(tools=[tool("f", properties={"a": schema}, required=["a"])], tool_choice="required")
    for seed in range(3):
        for _, arguments in path.parse(path.wander(random.Random(seed))).loaded_calls:
            assert re.fullmatch(FORMAT_PATTERNS[format], arguments["a"])
            jsonschema.validate(arguments["a"], schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


@families
def test_a_schema_binds_after_the_reasoning_and_leaves_room_for_calls(talk, name):
    path = talk(name).prepare(json_schema=SCHEMA)
    assert path.allows(reply(name, "So {a} is 1.", '{"a": 1}')) and path.allows(reply(name, "", '{"a": 1}'))
    assert not path.allows(reply(name, "Hm", '{"a": "b"}')) and not path.allows(reply(name, calls=[PARIS]))
    path.prepare(json_schema=SCHEMA, tools=[WEATHER])
    assert path.allows(reply(name, "Hm", '{"a": 1}')) and path.allows(reply(name, "Hm", calls=[PARIS]))
    assert path.parse(reply(name, "", '{"a": 1}')).text == '{"a": 1}'
    assert not path.allows(reply(name, "Hm", "Sunny."))
    assert all(path.allows(reply(name, "", text)) for text in ('{"a": 1, "name": "b"}', '{\n "a": 1\n}'))
    path.prepare(json_schema='{"properties": {"name": {"type": "string"}}}', tools=[WEATHER])
    assert path.allows(reply(name, "", '{"name": "get", "a": 1}')) and path.allows(reply(name, calls=[PARIS]))


@thinkers
def test_other_constraints_bind_after_the_reasoning_too(talk, name):
    for fields in ({"regex": " (left|right)"}, {"choices": [" left"]}, {"grammar": 'start: " " "left"\n%ignore "_"'}):
        path = talk(name).prepare(**fields)
        assert path.allows(written := reply(name, "Hm", " left")) and not path.allows(reply(name, "Hm", "left"))
        assert path.parse(written) == ("Hm", " left", [], "stop")


@families
def test_a_strict_tool_binds_only_if_it_is_called(talk, name):
    path = talk(name).prepare(tools=[STRICT, tool("loose", properties={"a": {"uniqueItems": True}})])
    before = "" if name in ("llama", "gpt-oss") else "Let me see.\n"
    assert path.allows(reply(name, "Hm", "It is <b>sunny</b> {today}."))
    assert path.allows(reply(name, "Hm", before, [PARIS])) and path.allows(reply(name, calls=[("loose", {"b": [1]})]))
    assert not path.allows(reply(name, "Hm", before, [("get_weather", {"days": 1})]))
    assert talk(name).prepare(tools=[WEATHER]).prompt.constraint is None


@families
def test_tool_choice_none_allows_no_call(talk, name):
    path = talk(name).prepare(tools=[WEATHER], tool_choice="none")
    assert path.allows(reply(name, "Hm", "Sunny.")) and not path.allows(reply(name, calls=[PARIS]))


@thinkers
@pytest.mark.parametrize("constraint", [{}, {"json_schema": SCHEMA}])
@pytest.mark.parametrize("budget", [0, 5])
def test_the_budget_closes_the_reasoning(talk, name, constraint, budget):
    path, (opener, closer) = talk(name).prepare(thinking_token_budget=budget, **constraint), FAMILIES[name].thinks
    opening = [] if FAMILIES[name].opens_thinking else path.encode(opener.strip())
    answer = path.encode("<|channel|>final<|message|>" * (name == "gpt-oss") + '{"a": 1}' + END)
    [thought] = path.encode("x")

    def think_for_ever(allowed, said):
        if len(said) < len(opening):
            return opening[len(said)]
        if closer in path.encoder.decode(said):
            return answer.pop(0)
        return thought if thought in allowed else allowed[0]

    assert path.parse(path.steer(think_for_ever, most=100)) == ("x" * budget, '{"a": 1}', [], "stop")


def test_the_budget_leaves_short_reasoning_and_the_answer_alone(talk):
    path = talk("hermes").prepare(thinking_token_budget=3)
    assert path.allows("<think>ab</think>A long answer about <think> tags." + END)
    assert path.allows("A long answer about <think> tags." + END)


def test_a_model_that_always_thinks_can_be_told_not_to(talk):
    path = talk("gpt-oss").prepare(reasoning_effort="none")
    assert "effort:low" in path.encoder.decode(path.prompt.token_ids)
    assert path.allows(reply("gpt-oss", "", "Hi")) and not path.allows(reply("gpt-oss", "Hm", "Hi"))


def tag(begin, content, end):
    return {"begin": begin, "content": content, "end": end}


JSON, TEXT = {"type": "json_schema", "json_schema": json.loads(SCHEMA)}, {"type": "any_text"}
FUNCTIONS = {
    "type": "triggered_tags",
    "triggers": ["<f="],
    "tags": [tag("<f=a>", JSON, "</f>"), tag("<f=b>", TEXT, "</f>")],
}
THOUGHT = {"type": "tag"} | tag("<think>", TEXT, "</think>")
DIGITS = {"type": "regex", "pattern": "[0-9]+"}


@pytest.mark.parametrize(
    ("document", "allowed", "refused"),
    [
        ({"format": FUNCTIONS}, ["x <f", 'x<f=a>{"a": 1}</f>y<f=b><f=</f>'], ["<f=c>", "<f=a>{}</f>", "<f=b>x"]),
        (
            {"format": FUNCTIONS | {"at_least_one": True, "stop_after_first": True}},
            ["<f=b>x</f>"],
            ["x<f=b></f>", "<f=b></f>x", ""],
        ),
        (
            {"triggers": ["<tool_call>"], "structures": [{"begin": "<tool_call>f", "schema": SCHEMA, "end": "</tool_call>"}]},
            ['x<tool_call>f{"a": 1}</tool_call>y', "x"],
            ["<tool_call>g"],
        ),
        (
            {"format": {"type": "sequence", "elements": [THOUGHT, TEXT, {"type": "const_string", "value": "="}, DIGITS]}},
            ["<think>a</think>b=12"],
            ["b=12", "<think>a</think>b=c"],
        ),
        (
            {"format": {"type": "tags_with_separator", "tags": [tag("(", DIGITS, [")", "]"])], "separator": ","}},
            ["", "(1),(2]"],
            ["(1)(2)"],
        ),
        (
            {"format": {"type": "or", "elements": [{"type": "plus", "content": THOUGHT}, {"type": "grammar", "grammar": 'root ::= "a"'}]}},
            ["a", "<think></think><think>b</think>"],
            [""],
        ),
        ({"format": JSON | {"style": "qwen_xml"}}, ["<parameter=a>\n1\n</parameter>\n"], ['{"a": 1}']),
    ],
)  # fmt: skip
def test_structural_tags(talk, document, allowed, refused):
    path = talk("hermes").prepare(prompt="Hello", structural_tag=json.dumps(document))
    assert [text for text in allowed + refused if path.allows(text + END)] == allowed


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"structural_tag": '{"format": {"type": "magic"}}'}, "structural_tag: .*magic"),
        ({"structural_tag": json.dumps({"format": FUNCTIONS | {"triggers": ["!"]}})}, "no trigger begins <f=a>"),
        ({"structural_tag": '{"format": ' + '{"type": "star", "content": ' * 5000}, "nested too deeply"),
        ({"tools": [tool("f", minProperties=1)], "tool_choice": "required"}, "tools: minProperties"),
        ({"tools": [tool("f", properties={"a": {"enum": 5}})], "tool_choice": "required"}, "tools: .*wrong type"),
        ({"tools": [tool("f", **{"$ref": "#"})], "tool_choice": "required"}, "tools: it is nested too deeply"),
        ({"tools": [WEATHER], "tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ({"tools": [WEATHER], "tool_names": ["other"]}, "tool_choice names other"),
        ({"tools": [WEATHER], "tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "tool_choice needs tools"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must be"),
        ({"tools": [WEATHER, tool("a b")]}, r"tools\[1\] needs a name"),
        ({"tools": [WEATHER, tool("get_weather")]}, "two different functions"),
        ({"prompt": "Hello", "tools": [WEATHER]}, "tools needs messages"),
        ({"thinking_token_budget": -1}, "thinking_token_budget"),
        ({"reasoning_effort": "keen"}, "reasoning_effort must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(talk, fields, words):
    with pytest.raises(InvalidArgument, match=words):
        talk("qwen-xml").prepare(**fields)
