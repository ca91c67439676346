"""Replies in each family's syntax, written by a template and read back by the parser."""

# ruff: noqa: E501
import itertools
import json
import random
import sys

import pytest

from oarlock.serving.syntax.cursor import Cursor
from tests.serving.syntax.talk import tool
from tests.support.syntaxes import END, FAMILIES, WEATHER, reply

families = pytest.mark.parametrize("name", FAMILIES)
PARIS = ("get_weather", {"city": "Paris", "days": 3})
TYPED = tool(
    "files.write-all",
    properties={
        "text": {"type": "string"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "number": {"type": "number"},
        "flag": {"type": "boolean"},
        "nested": {"$ref": "#/$defs/nested"},
    },
    **{"$defs": {"nested": {"type": ["object", "array"]}}},
)
TOOLS = [WEATHER, TYPED, tool("now")]
AWKWARD = [
    "123", "true", "", " ", "\n", '"', "\\", "\\n", "{", "}", "]", ",", ":", "<", "船", "🚣", "é", "a", "  b\t", '{"name": ',
    "</parameter> x", "</arg_value> x", "</tool_call>", "</invoke>", "```", "[ARGS]",
]  # fmt: skip


def random_text(pick):
    return "".join(pick.choices(AWKWARD, k=pick.randrange(5)))


def random_value(pick, depth=2):
    scalars = [random_text(pick), pick.randrange(-99, 10**20), pick.random(), True, None]
    if not depth or pick.random() < 0.3:
        return pick.choice(scalars)
    items = [random_value(pick, depth - 1) for _ in range(pick.randrange(3))]
    return pick.choice([items, {f"k{index}": item for index, item in enumerate(items)}])


def random_call(pick):
    arguments = {"text": random_text(pick), "maybe": pick.choice([None, random_text(pick)]), "number": pick.random()}
    arguments |= {"flag": pick.random() < 0.5, "nested": {"a": random_value(pick)}}
    kept = dict(pick.sample(sorted(arguments.items()), pick.randrange(6)))
    return pick.choice([("files.write-all", kept)] * 4 + [("now", {}), PARIS])


def random_turn(pick, name):
    family = FAMILIES[name]
    calls = [random_call(pick) for _ in range(pick.randrange(4 if family.parallel else 2))]
    reasoning = pick.choice(["", "Is 1 < 2?\n\nYes, 🚣 {so}."]) if family.thinks else ""
    text = pick.choice(["", "Let me <see>,\n 船 [1]."]) if calls and name != "llama" else "" if calls else "a <b> {\n"
    return reasoning, text, calls


def respell(pick, path, token_ids):
    """The same text in other tokens."""
    vocabulary = path.encoder.tokenizer
    pieces = [(token, vocabulary.id_to_token(token)) for token in token_ids]
    apart = [token not in path.encoder.added_tokens.values() and pick.random() < 0.5 for token in token_ids]
    return [
        each
        for (token, piece), split in zip(pieces, apart, strict=True)
        for each in (map(vocabulary.token_to_id, piece) if split else [token])
    ]


def random_sizes(pick):
    return (pick.choice([1, 1, 2, 3, 8, 50]) for _ in itertools.count())


@families
def test_the_syntax_is_found_from_the_template(talk, name):
    assert talk(name).model.chat.syntax.calls.name == FAMILIES[name].parser


@families
def test_a_reply_parses_the_same_however_its_tokens_fall(talk, name):
    path = talk(name).prepare(tools=TOOLS)
    for seed in range(40):
        pick = random.Random(seed)
        reasoning, text, calls = random_turn(pick, name)
        token_ids = path.encode(reply(name, reasoning, text, calls))
        whole = path.parse(token_ids)
        finish = "tool_calls" if calls else "stop"
        assert whole._replace(calls=whole.loaded_calls) == (reasoning, text, calls, finish)
        assert path.parse(respell(pick, path, token_ids), random_sizes(pick)) == whole


@families
def test_a_garbled_reply_parses_the_same_however_its_tokens_fall(talk, name):
    path = talk(name).prepare(tools=TOOLS)
    for seed in range(40):
        pick = random.Random(seed)
        *token_ids, end = path.encode(reply(name, *random_turn(pick, name)).encode("ascii", "ignore").decode() + END)
        markers = [token for token in path.model.chat.syntax.markers.symbols if token not in path.ends] or token_ids
        for _ in range(3):
            at = pick.randrange(len(token_ids) + 1)
            token_ids[at : at + pick.randrange(6)] = pick.choices(markers + token_ids[:9], k=pick.randrange(1, 3))
        whole = path.parse([*token_ids, end])
        assert path.parse(respell(pick, path, [*token_ids, end]), random_sizes(pick)) == whole
        json.dumps(whole, ensure_ascii=False).encode()  # No symbol of a marker leaks.


@families
def test_a_call_that_is_cut_short_gains_nothing_invented(talk, name):
    path = talk(name).prepare(tools=TOOLS)
    token_ids = path.encode(reply(name, calls=[PARIS]))
    [(_, whole)], begun = path.parse(token_ids).calls, 0
    for length in range(1, len(token_ids) - 1):
        cut = path.parse(token_ids[:length])
        assert cut.finish == "length" and not (cut.calls and cut.text)
        assert all(called == "get_weather" and whole.startswith(arguments) for called, arguments in cut.calls)
        begun += any(arguments.endswith("Par") for _, arguments in cut.calls)
    assert begun == 1  # Strings stream.


def work_of(parse, monkeypatch):
    """Lines of Python that run, and characters that the cursor holds at each step."""
    work, feed = itertools.count(), Cursor.feed
    held = []

    def trace(frame, event, argument):
        next(work)
        return trace

    monkeypatch.setattr(Cursor, "feed", lambda cursor, piece: (feed(cursor, piece), held.append(len(cursor.text))))
    sys.settrace(trace)
    try:
        parse()
    finally:
        sys.settrace(None)
        monkeypatch.undo()
    return next(work) + sum(held)


@families
def test_parsing_takes_work_in_proportion_to_length(talk, name, monkeypatch):
    path, family = talk(name).prepare(tools=TOOLS), FAMILIES[name]
    call = reply(name, calls=[PARIS]).removesuffix(END)

    def long_replies(size):
        awkward = '</param <tool_ "\\ \n' * size + " " * 4 * size + "."
        arguments = {"text": awkward, "maybe": awkward, "nested": [[1, {"a": None}]] * size}
        yield reply(name, awkward, "" if name == "llama" else awkward, [("files.write-all", arguments)])
        yield reply(name, calls=[PARIS] * (size // 4 if family.parallel else 1))
        yield (call[: len(call) // 3] + "\n") * (size // 4) + END  # Calls that begin and go nowhere.

    for short, long in zip(long_replies(16), long_replies(64), strict=True):
        less, more = (work_of(lambda text=text: path.parse(text), monkeypatch) for text in (short, long))
        assert more < 4.4 * less


@families
def test_without_tools_or_markers_a_reply_is_unchanged(talk, name):
    text = ' \n{"name": "get_weather", "parameters": {}} <b>\n\n'
    path = talk(name).prepare(thinking=False, regex="(?s).*") if FAMILIES[name].opens_thinking else talk(name).prepare()
    assert path.parse("<|channel|>final<|message|>" * (name == "gpt-oss") + text + END) == ("", text, [], "stop")


CALL = [("get_weather", {"city": "Paris"})]
HERMES = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
XML = "<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n</function>"
HARMONY_BODY = '<|message|>{"city": "Paris"}<|call|>'


@pytest.mark.parametrize(
    ("name", "written", "reasoning", "text", "calls"),
    [
        ("hermes", "\n<think>\nHm.\n</think>\n\n    code\n", "Hm.", "    code\n", []),
        ("hermes", "<think>\n\n</think>\n\nUse <think> tags.", "", "Use <think> tags.", []),
        ("hermes", "</think>\nHi", "", "Hi", []),
        ("hermes", f"<think>Perhaps {HERMES}? No.</think>Hi", f"Perhaps {HERMES}? No.", "Hi", []),
        ("hermes", f"<think>So:\n{HERMES}", "So:", "", CALL),
        ("hermes", f"One.\n{HERMES}\nTwo.\n{HERMES}\n", "", "One.\n\nTwo.", CALL * 2),
        ("hermes", '<tool_call>{"arguments": {"city": "Paris"}, "name": "get_weather"}</tool_call>', "", "", CALL),
        ("hermes", r'<tool_call>{"name": "get_weather", "arguments": "{\"city\": \"Paris\"}"}', "", "", CALL),
        ("hermes", HERMES.replace("}}", "}"), "", "", CALL),
        ("hermes", HERMES.replace("}}", "}}}"), "", "", CALL),
        ("hermes", HERMES.replace("Paris", "a\nb"), "", "", [("get_weather", {"city": "a\nb"})]),
        ("hermes", '<tool_call>[{"name": "now"}, {"name": "x", "arguments": null}]</tool_call>', "", "", [("now", {}), ("x", {})]),
        ("hermes", "Write <tool_call> and </tool_call>.", "", "Write <tool_call> and </tool_call>.", []),
        ("hermes", "<tool_call>{oops}</tool_call>", "", "<tool_call>{oops}</tool_call>", []),
        ("qwen-xml", f"<think>\nHm</think>\n\n{XML}", "Hm", "", CALL),
        ("qwen-xml", "</think><tool_call><function=get_weather><parameter=city>Paris</parameter></tool_call>", "", "", CALL),
        ("qwen-xml", "</think>Try <function=f> now", "", "Try <function=f> now", []),
        (
            "qwen-xml",
            "</think><function=files.write-all><parameter=flag>True</parameter><parameter=nested>{'a': None}</parameter>"
            "<parameter=number>NaN</parameter><parameter=other>7</parameter></function>",
            "", "", [("files.write-all", {"flag": True, "nested": {"a": None}, "number": "NaN", "other": 7})],
        ),
        ("glm", "<tool_call>now</tool_call><tool_call>get_weather<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>", "", "", [("now", {}), *CALL]),
        ("llama", '<|python_tag|>{"type": "function", "name": "get_weather", "parameters": {"city": "Paris"}}<|eom_id|>', "", "", CALL),
        ("llama", '{"name": "now", "parameters": {}}; {"name": "now", "parameters": {}}', "", "", [("now", {})] * 2),
        ("llama", '{"name": "Ann", "parameters": {}}', "", '{"name": "Ann", "parameters": {}}', []),
        ("llama", ' {"age": 3}', "", ' {"age": 3}', []),
        ("mistral-old", '[TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}', "", "", CALL),
        ("mistral-new", '[TOOL_CALLS]get_weather[CALL_ID]abcdef123[ARGS]{"city": "Paris"}', "", "", CALL),
        ("mistral-new", '[TOOL_CALLS]get_weather{"city": "Paris"}', "", "", CALL),
        ("mistral-new", '[TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Paris"}}]', "", "", CALL),
        ("kimi", '<|tool_call_begin|> get_weather:7 <|tool_call_argument_begin|> {"city": "Paris"} <|tool_call_end|>', "", "", CALL),
        ("gemma4", '<|tool_call>call:get_weather{ city: "Paris" }<tool_call|><|tool_response>', "", "", CALL),
        ("gemma4", "<|tool_call>call:now{at:12:30,a:None}<tool_call|>", "", "", [("now", {"at": "12:30", "a": None})]),
        ("gemma4", "thought\nHm\n<channel|>Hi", "Hm", "Hi", []),
        ("gemma4", "thoughtful", "", "thoughtful", []),
        ("gemma4", '<|channel>thought\nHm<|tool_call>call:get_weather{city:<|"|>Paris<|"|>}<tool_call|>', "Hm", "", CALL),
        ("gemma4", "Hi <|channel>thought\nHm\n<channel|>there", "Hm", "Hi there", []),
        ("gpt-oss", " to=functions.get_weather<|channel|>commentary json" + HARMONY_BODY, "", "", CALL),
        ("gpt-oss", "<|channel|>analysis to=functions.get_weather<|channel|>commentary" + HARMONY_BODY, "", "", CALL),
        ("gpt-oss", "<|channel|>??<|end|><|start|>assistant<|channel|>final<|message|>Hi<|return|>", "", "Hi", []),
        ("gpt-oss", "<|channel|>final Hi", "", "Hi", []),
    ],
)  # fmt: skip
def test_what_models_really_write(talk, name, written, reasoning, text, calls):
    parsed = talk(name).prepare(tools=TOOLS).parse(written + END)
    assert (parsed.reasoning, parsed.text, parsed.loaded_calls) == (reasoning, text, calls)


def test_a_marker_spelt_in_ordinary_tokens_is_text(talk):
    path, text = talk("hermes").prepare(tools=TOOLS), f"<think>a</think>{HERMES}"
    spelt = [token for character in text for token in path.encode(character)]
    assert path.parse(spelt + path.encode(END)) == ("", text, [], "stop")


def test_stop_strings_end_only_the_answer(talk):
    path = talk("hermes").prepare(tools=TOOLS, stop=["is", ".!"])
    assert path.parse("<think>It is.</think>So it is!" + END) == ("It is.", "So it ", [], "stop")
    parsed = path.parse("Well." + HERMES + END)
    assert (parsed.text, parsed.loaded_calls, parsed.finish) == ("Well.", CALL, "tool_calls")


def test_without_parallel_calls_the_reply_ends_at_the_second(talk):
    path = talk("hermes").prepare(tools=TOOLS, parallel_tool_calls=False)
    parsed = path.parse(HERMES * 9 + END, itertools.repeat(1))
    assert (parsed.loaded_calls, parsed.finish) == (CALL, "tool_calls")


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gpt-oss"])
def test_reasoning_tokens_are_those_between_the_markers(talk, name):
    path = talk(name).prepare()
    assert sum(event.reasoning_tokens for event in path.events(path.encode(reply(name, "abcd", "xy")))) == 4


def test_special_tokens_can_be_shown(talk):
    path = talk("hermes").prepare(skip_special_tokens=False)
    assert path.parse("<think>a</think>b<|turn|>c" + END).text == "b<|turn|>c"
