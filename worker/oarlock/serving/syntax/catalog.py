"""Every syntax that is built in, and how one is chosen for a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from oarlock.core.errors import StartupError
from oarlock.core.settings import Settings
from oarlock.serving.syntax.calls import CallSyntax
from oarlock.serving.syntax.declared import REASONING_FIELDS, DeclaredSyntax, template_text
from oarlock.serving.syntax.gemma_calls import GemmaCalls
from oarlock.serving.syntax.harmony import ANALYSIS, HarmonyCalls, HarmonySyntax
from oarlock.serving.syntax.json_calls import BareCalls, HeadedCalls, JsonCalls, MistralCalls
from oarlock.serving.syntax.syntax import Reasoning, ReplySyntax
from oarlock.serving.syntax.xml_calls import XmlCalls

_Syntax = TypeVar("_Syntax", Reasoning, CallSyntax)

HARMONY = HarmonyCalls(name="openai", clues=("<|channel|>", "<|message|>"), ends=("<|call|>", "<|return|>"))
HERMES = JsonCalls(name="hermes", clues=("<tool_call>",), open="<tool_call>", close="</tool_call>")
LLAMA = BareCalls(
    name="llama3_json",
    clues=('{"name": "probe", "parameters":',),  # From ChatTemplate.example.
    open="<|python_tag|>",
    arguments_key="parameters",
    ends=("<|eom_id|>",),
)
QWEN_XML = XmlCalls(
    name="qwen3_xml",
    clues=("<tool_call>", "<function="),
    open="<tool_call>",
    close="</tool_call>",
    call_open="<function=",
    name_close=">",
    key_open="<parameter=",
    key_close=">",
    padding="\n",
    value_close="</parameter>",
    call_close="</function>",
)
GLM = XmlCalls(
    name="glm45",
    clues=("<tool_call>", "<arg_key>"),
    call_open="<tool_call>",
    key_open="<arg_key>",
    key_close="</arg_key>",
    value_open="<arg_value>",
    value_close="</arg_value>",
    call_close="</tool_call>",
    ends=("<|observation|>",),
)
MINIMAX = XmlCalls(
    name="minimax_m2",
    clues=("<minimax:tool_call>",),
    open="<minimax:tool_call>",
    close="</minimax:tool_call>",
    call_open='<invoke name="',
    name_close='">',
    key_open='<parameter name="',
    key_close='">',
    value_close="</parameter>",
    call_close="</invoke>",
    separator="",
)
_DSML = "\uff5cDSML\uff5c"  # DeepSeek's markers have full-width bars.


def _deepseek_xml(name: str, group: str, space: str = "") -> XmlCalls:
    return replace(
        MINIMAX,
        name=name,
        clues=(f"{_DSML}{group}>",),
        open=f"<{_DSML}{group}>",
        close=f"</{_DSML}{group}>",
        call_open=f'<{_DSML}{space}invoke name="',
        key_open=f'<{_DSML}{space}parameter name="',
        value_close=f"</{_DSML}{space}parameter>",
        call_close=f"</{_DSML}{space}invoke>",
        flags_strings=True,
    )


DEEPSEEK_XML = _deepseek_xml("deepseek_v32", "function_calls")
_DEEPSEEK = "<\uff5ctool▁{}\uff5c>".format
_DEEPSEEK_V31 = HeadedCalls(
    name="deepseek_v31",
    clues=(_DEEPSEEK("sep"),),
    open=_DEEPSEEK("calls▁begin"),
    close=_DEEPSEEK("calls▁end"),
    call_open=_DEEPSEEK("call▁begin"),
    arguments_open=_DEEPSEEK("sep"),
    call_close=_DEEPSEEK("call▁end"),
    separator="",
)
_MISTRAL = MistralCalls(name="mistral", clues=("[TOOL_CALLS]", "[ARGS]"), open="[TOOL_CALLS]", listed=False)

# The first whose clues a template has is chosen.
CALL_SYNTAXES: list[CallSyntax] = [
    HARMONY,
    GemmaCalls(
        name="gemma4",
        clues=("<|tool_call>",),
        call_open="<|tool_call>",
        call_close="<tool_call|>",
        quote='<|"|>',
        ends=("<|tool_response>",),
    ),
    QWEN_XML,
    GLM,
    MINIMAX,
    DEEPSEEK_XML,
    _deepseek_xml("deepseek_v41", " calls", " "),
    _deepseek_xml("deepseek_v4", "tool_calls"),
    replace(
        _DEEPSEEK_V31,
        name="deepseek_v3",
        clues=(_DEEPSEEK("sep"), "```json"),
        name_prefix="function" + _DEEPSEEK("sep"),
        arguments_open="```json",
        call_close="```" + _DEEPSEEK("call▁end"),
    ),
    _DEEPSEEK_V31,
    HeadedCalls(
        name="kimi_k2",
        clues=("<|tool_call_argument_begin|>",),
        open="<|tool_calls_section_begin|>",
        close="<|tool_calls_section_end|>",
        call_open="<|tool_call_begin|>",
        name_prefix="functions.",
        numbered=True,
        arguments_open="<|tool_call_argument_begin|>",
        call_close="<|tool_call_end|>",
        separator="",
    ),
    _MISTRAL,
    replace(_MISTRAL, clues=("[TOOL_CALLS]",), listed=True),
    HERMES,
    JsonCalls(
        name="minimax", clues=("<tool_calls>", "tool-name"), open="<tool_calls>", close="</tool_calls>", separator=""
    ),
    LLAMA,
]
_THINK = Reasoning("qwen3", "<think>", "</think>")
REASONING_SYNTAXES = [
    ANALYSIS,
    Reasoning("gemma4", "<|channel>thought", "<channel|>", bare_open="thought\n"),
    Reasoning("mistral", "[THINK]", "[/THINK]"),
    _THINK,
]

# vLLM's other names for the same syntaxes, and those of earlier releases.
_CALL_ALIASES = {
    "hermes": "qwen qwen2.5 qwen3",
    "qwen3_xml": "qwen3_coder qwen_coder qwen_xml mimo nemotron",
    "llama3_json": "llama4_json llama json",
    "glm45": "glm47 glm45_moe glm47_moe glm",
    "deepseek_v3": "deepseek",
    "deepseek_v31": "deepseek31",
    "deepseek_v32": "deepseek32",
    "deepseek_v41": "deepseek_v4.1",
    "kimi_k2": "kimik2",
    "mistral": "mistral_v13",
    "none": "passthrough plain",
}
_REASONING_ALIASES = {
    "qwen3": "deepseek_r1 deepseek_v3 deepseek_v4 glm45 glm47 kimi_k2 mimo minimax_m2 nemotron_v3 olmo3 step3",
    "none": "minimax_m2_append_think",
}
# For a template that lists tools and writes no call.
_FAMILY_CALLS = {"qwen3_5": "qwen3_xml", "qwen": "hermes", "llama": "llama3_json", "mistral": "mistral"}


def check_parser_names(settings: Settings) -> None:
    _named("--tool-call-parser", settings.tool_call_parser, CALL_SYNTAXES, _CALL_ALIASES)
    _named("--reasoning-parser", settings.reasoning_parser, REASONING_SYNTAXES, _REASONING_ALIASES)


def choose_syntax(
    settings: Settings,
    response_template: dict[str, Any] | None,
    chat_template: str,
    family: str,
    added_tokens: Mapping[str, int],
    special_ids: frozenset[int],
) -> ReplySyntax:
    """By the flags, the response template, the chat template and what it writes, and the family, in that order."""
    fields = (response_template or {}).get("fields", {})
    thinking_field = next((fields[name] for name in REASONING_FIELDS if name in fields), None)
    evidence = chat_template.replace('\\"', '"')

    if name := settings.reasoning_parser:
        reasoning = next(iter(_named("", name, REASONING_SYNTAXES, _REASONING_ALIASES)), None)
    elif thinking_field:
        reasoning = _reasoning_in(template_text(thinking_field)) or _declared_reasoning(thinking_field)
    else:
        reasoning = _reasoning_in(evidence) or _reasoning_in(" ".join(added_tokens))

    if name := settings.tool_call_parser:
        named = _named("", name, CALL_SYNTAXES, _CALL_ALIASES)
        calls = _calls_in(evidence, named) or next(iter(named), None)
    elif "tool_calls" in fields:
        calls = _declared_calls(fields["tool_calls"])
    else:
        calls = _calls_in(evidence, CALL_SYNTAXES)
        guess = next((name for prefix, name in _FAMILY_CALLS.items() if family.startswith(prefix)), None)
        if not calls and guess and "tools" in evidence and "tool_calls" not in evidence:
            calls = _named("", guess, CALL_SYNTAXES, {})[0]

    if calls is HARMONY or reasoning is ANALYSIS:
        calls = None if settings.tool_call_parser and not calls else HARMONY
        return HarmonySyntax(ANALYSIS, calls, added_tokens, special_ids, HarmonySyntax.MARKERS)
    unknown = (thinking_field and not reasoning) or ("tool_calls" in fields and not calls)
    framed = fields.get("content", {}).keys() & {"open", "open_pattern"}
    if response_template and (unknown or framed) and not (settings.reasoning_parser or settings.tool_call_parser):
        return DeclaredSyntax(response_template, reasoning, added_tokens, special_ids)
    return ReplySyntax(reasoning, calls, added_tokens, special_ids)


def _named(flag: str, name: str | None, syntaxes: list[_Syntax], aliases: dict[str, str]) -> list[_Syntax]:
    own = next((own for own, others in aliases.items() if name in others.split()), name)
    found = [syntax for syntax in syntaxes if syntax.name == own]
    if not found and own not in (None, "none"):
        names = ", ".join(sorted({syntax.name for syntax in syntaxes}))
        raise StartupError(f"{flag} {name} is not known; use one of {names} or none, or leave it out")
    return found


def _reasoning_in(text: str) -> Reasoning | None:
    if _calls_in(text, [HARMONY]):
        return ANALYSIS
    return next((syntax for syntax in REASONING_SYNTAXES if syntax.close in text or syntax.open in text), None)


def _calls_in(text: str, syntaxes: list[CallSyntax]) -> CallSyntax | None:
    return next((syntax for syntax in syntaxes if all(clue in text for clue in syntax.clues)), None)


def _declared_reasoning(field: dict[str, Any]) -> Reasoning | None:
    match field:
        case {"open": str(open), "close": str(close)}:
            return Reasoning(f"{open.strip()} of the response template", open.strip(), close.strip())
    return None


def _declared_calls(field: dict[str, Any]) -> CallSyntax | None:
    match field:
        case {"open": str(open), "close": str(close), "content": "json", "transform": {"function": "{content}"}}:
            if open.strip() != HERMES.open:
                return JsonCalls(
                    name=f"{open.strip()} of the response template", open=open.strip(), close=close.strip()
                )
    text = template_text(field)
    known = _calls_in(text, CALL_SYNTAXES) or (LLAMA if '"parameters":' in text else None)
    return known if field.get("content") == ("xml-inline" if isinstance(known, XmlCalls) else "json") else None
