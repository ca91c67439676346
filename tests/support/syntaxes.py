"""A small chat template and tokenizer for each family's way of writing reasoning and tool calls.

`files(name)` suits `write_toy` and `drive`, and `reply(name, ...)` is the text that such a model would write.
"""

import json
from typing import NamedTuple

from jinja2 import Environment
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

END = "<|end_of_turn|>"
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The forecast.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}


class Family(NamedTuple):
    parser: str
    calls: str  # Jinja, over `calls`.
    tokens: str  # Added, and not special.
    special: str = ""
    thinks: tuple[str, str] | None = ("<think>", "</think>")
    opens_thinking: bool = False  # Its prompt ends with the first of those.
    parallel: bool = True


def _each(call, between=""):
    return "{% for c in calls %}" + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}"


def _arguments(argument):
    return "{% for k, v in c.arguments.items() %}" + argument + "{% endfor %}"


def _bars(text):
    """DeepSeek's markers."""
    return text.replace("|", "\uff5c").replace("~", "▁")


_JSON = "{{ c.arguments | tojson }}"
_VALUE = "{{ v if v is string else v | tojson }}"
_SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('ids must have 9 characters') }}{% endif %}"
_THINK = "<think> </think> "
_DEEPSEEK = _bars("<|tool~calls~begin|> <|tool~calls~end|> <|tool~call~begin|> <|tool~call~end|> <|tool~sep|>")
_KIMI = ["calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end"]
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, each in v | dictsort %}{{ k }}:{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for each in v %}{{ value(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

FAMILIES = {
    "hermes": Family(
        "hermes",
        _each('<tool_call>\n{"name": "{{ c.name }}", "arguments": ' + _JSON + "}\n</tool_call>", "{{ '\\n' }}"),
        _THINK + "<tool_call> </tool_call>",
    ),
    "hermes-spelt": Family(  # No marker is a token.
        "hermes", _each('<tool_call>\n{"name": "{{ c.name }}", "arguments": ' + _JSON + "}\n</tool_call>"), ""
    ),
    "qwen-xml": Family(
        "qwen3_xml",
        _each(
            "<tool_call>\n<function={{ c.name }}>\n"
            + _arguments("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            "{{ '\\n' }}",
        ),
        _THINK + "<tool_call> </tool_call>",
        opens_thinking=True,
    ),
    "llama": Family(
        "llama3_json",
        _each('{"name": "{{ c.name }}", "parameters": ' + _JSON + "}", "; "),
        "",
        "<|python_tag|> <|eom_id|>",
        thinks=None,
        parallel=False,
    ),
    "mistral-old": Family(
        "mistral",
        "[TOOL_CALLS]["
        + _each(_SHORT_ID + '{"name": "{{ c.name }}", "arguments": ' + _JSON + ', "id": "{{ c.id }}"}', ", ")
        + "]",
        "",
        "[TOOL_CALLS]",
        thinks=None,
    ),
    "mistral-new": Family(
        "mistral",
        _each("[TOOL_CALLS]{{ c.name }}[ARGS]" + _JSON),
        "",
        "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
        thinks=("[THINK]", "[/THINK]"),
    ),
    "gemma4": Family(
        "gemma4",
        _GEMMA_VALUE + _each("<|tool_call>call:{{ c.name }}{{ value(c.arguments) }}<tool_call|>"),
        "",
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
        thinks=("<|channel>thought\n", "<channel|>"),
    ),
    "gpt-oss": Family(
        "openai",
        _each("<|channel|>commentary to=functions.{{ c.name }} <|constrain|>json<|message|>" + _JSON + "<|call|>"),
        "",
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
        thinks=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        parallel=False,
    ),
    "glm": Family(
        "glm45",
        _each(
            "<tool_call>{{ c.name }}\n"
            + _arguments("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
            + "</tool_call>"
        ),
        _THINK + "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "deepseek-v3": Family(
        "deepseek_v3",
        _bars("<|tool~calls~begin|>")
        + _each(
            _bars("<|tool~call~begin|>function<|tool~sep|>")
            + "{{ c.name }}\n```json\n"
            + _JSON
            + _bars("\n```<|tool~call~end|>"),
            "{{ '\\n' }}",
        )
        + _bars("<|tool~calls~end|>"),
        _THINK + _DEEPSEEK,
        opens_thinking=True,
    ),
    "deepseek-v3.1": Family(
        "deepseek_v31",
        _bars("<|tool~calls~begin|>")
        + _each(_bars("<|tool~call~begin|>{{ c.name }}<|tool~sep|>") + _JSON + _bars("<|tool~call~end|>"))
        + _bars("<|tool~calls~end|>"),
        _THINK + _DEEPSEEK,
    ),
    "deepseek-v3.2": Family(
        "deepseek_v32",
        _bars("<|DSML|function_calls>\n")
        + _each(
            _bars('<|DSML|invoke name="{{ c.name }}">\n')
            + _arguments(
                _bars('<|DSML|parameter name="{{ k }}" string="')
                + "{{ 'true' if v is string else 'false' }}\">"
                + _VALUE
                + _bars("</|DSML|parameter>\n")
            )
            + _bars("</|DSML|invoke>\n")
        )
        + _bars("</|DSML|function_calls>"),
        _THINK + _bars("|DSML|"),
    ),
    "kimi": Family(
        "kimi_k2",
        "<|tool_calls_section_begin|>"
        + _each(
            "<|tool_call_begin|>functions.{{ c.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
            + _JSON
            + "<|tool_call_end|>"
        )
        + "<|tool_calls_section_end|>",
        _THINK + " ".join(f"<|tool_{name}|>" for name in _KIMI),
    ),
    "minimax": Family(
        "minimax_m2",
        "<minimax:tool_call>\n"
        + _each(
            '<invoke name="{{ c.name }}">\n'
            + _arguments('<parameter name="{{ k }}">' + _VALUE + "</parameter>\n")
            + "</invoke>\n"
        )
        + "</minimax:tool_call>",
        _THINK + "<minimax:tool_call> </minimax:tool_call>",
        opens_thinking=True,
    ),
}


def template(name):
    """After a tool's result the prompt ends in another token, unless it opens the reasoning or is gpt-oss's."""
    family, harmony = FAMILIES[name], name == "gpt-oss"
    opener, closer = family.thinks or ("", "")
    opening = "<|start|>assistant" if harmony else "<|turn|>assistant{{ '=' if messages[-1].role == 'tool' else ':' }}"
    if family.thinks and not harmony:
        opening += f"{{% if enable_thinking is false %}}{opener}{closer}{{% else %}}"
        opening += f"{opener if family.opens_thinking else ''}{{% endif %}}"
    return (
        "{% if tools %}<|turn|>tools:{{ tools | tojson }}" + END + "{% endif %}"
        "{% if reasoning_effort %}<|turn|>effort:{{ reasoning_effort }}" + END + "{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}:"
        f"{{% if m.reasoning_content %}}{opener}{{{{ m.reasoning_content }}}}{closer}{{% endif %}}{{{{ m.content }}}}"
        "{% if m.tool_calls %}{% set ns = namespace(calls=[]) %}{% for each in m.tool_calls %}"
        "{% set ns.calls = ns.calls + [dict(each.function, id=each.id)] %}{% endfor %}{% set calls = ns.calls %}"
        f"{family.calls}{{% endif %}}{END}{{% endfor %}}{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


def tokenizer(name, words=()):
    """Byte-level. `words` become ordinary tokens that a model can draw, and that no prompt is encoded with."""
    family, to_pieces = FAMILIES[name], pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = [('"', ":"), ("<", "/"), (">", "Ċ"), ("Ċ", "<"), ("}", "}"), ("Ċ", "Ċ"), ("{", '"'), ("e", "r")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    pieces += [to_pieces.pre_tokenize_str(word)[0][0] for word in words]
    built = Tokenizer(models.BPE({piece: index for index, piece in enumerate(dict.fromkeys(pieces))}, merges))
    built.pre_tokenizer, built.decoder = to_pieces, decoders.ByteLevel()
    built.add_special_tokens([END, "<|turn|>", *family.special.split()])
    built.add_tokens([AddedToken(text, normalized=False) for text in family.tokens.split()])
    return built


def files(name, words=()):
    config = {"eos_token": END, "chat_template": template(name)}
    return {"tokenizer.json": tokenizer(name, words).to_str(), "tokenizer_config.json": config}


def reply(name, reasoning="", text="", calls=()):
    """What follows the prompt, up to its end-of-sequence token. `calls` are pairs of a name and a dict."""
    family, environment = FAMILIES[name], Environment()
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    written = ""
    if family.thinks and (reasoning or family.opens_thinking):
        written = ("" if family.opens_thinking else family.thinks[0]) + reasoning + family.thinks[1]
    if name == "gpt-oss" and text:
        channel, after = ("commentary", "<|end|><|start|>assistant") if calls else ("final", "")
        text = f"<|channel|>{channel}<|message|>{text}{after}"
    listed = [{"name": tool, "arguments": arguments, "id": "abcdef123"} for tool, arguments in calls]
    return written + text + (environment.from_string(family.calls).render(calls=listed) if calls else "") + END
