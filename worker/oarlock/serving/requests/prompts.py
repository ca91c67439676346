"""A request's text to token ids, with the constraint and the parser that its reply needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from oarlock.api import limits
from oarlock.core.requests import Constraint
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.model import ServedModel
from oarlock.serving.requests.checks import check_characters, check_count, check_range, check_token_ids
from oarlock.serving.requests.constraints import Functions, reply_constraint, with_budget
from oarlock.serving.requests.turns import Turns
from oarlock.serving.syntax.calls import is_name, new_call_id
from oarlock.serving.syntax.catalog import LLAMA
from oarlock.serving.syntax.syntax import Opening, ReplySyntax
from oarlock.serving.text.reader import ReplyFormat
from oarlock.serving.text.template import ChatTemplate, wants_thinking
from oarlock.serving.text.tokenizer import Check
from oarlock.serving.types import GenerateRequest, PromptedRequest

_BRIEF_TEXT_CHARACTERS = 10_000  # A few milliseconds of work.
_LONG_TEXT_CHARACTERS = 100_000
_END_TOKENS = 16  # Enough for any marker, and the line breaks after it.
_CHAT_FIELDS = ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TOOL_CHOICES = ("auto", "none", "required")


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: list[int]
    constraint: Constraint | None = None
    format: ReplyFormat = field(default_factory=ReplyFormat)
    end_ids: frozenset[int] = frozenset()  # They end the reply, as the model's end-of-sequence ids do.


class Prompts:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        # Several queues, so that short prompts never wait behind long ones.
        # A turn passes on only when the loop comes round, which under load takes longer than a brief text does.
        self._brief_texts = Turns("tokenize-brief", threads=4, share=64)
        self._short_texts = Turns("tokenize", threads=4, share=2)
        self._long_texts = Turns("tokenize-long", threads=3, share=1)

    async def prepare(self, request: PromptedRequest, client: int, context: int) -> Prompt:
        """Refuses only text that is far longer than `context`."""
        form = request.input_field
        needs_text = [] if form == "token_ids" else [form]
        if isinstance(request, GenerateRequest):
            _check_choices(request)
            needs_text += request.constraint_fields
            needs_text += [] if request.thinking_token_budget is None else ["thinking_token_budget"]
        if form != "messages" and (name := next((name for name in _CHAT_FIELDS if getattr(request, name)), None)):
            raise InvalidArgument(f"{name} needs messages")
        if not needs_text:
            return Prompt(list(request.token_ids))
        if not self._model.encoder:
            advice = "; use token_ids" if form != "token_ids" else ""
            raise InvalidArgument(f"{needs_text[0]} needs a tokenizer, and this model has none{advice}")
        characters = _chat_characters(request) if request.messages else len(request.prompt or "")
        check_characters(form, characters, limits.MAX_PROMPT_CHARACTERS)
        turns = self._long_texts if characters > _LONG_TEXT_CHARACTERS else self._short_texts
        plain = not (request.tools or (isinstance(request, GenerateRequest) and request.constraint_fields))
        if plain and characters <= _BRIEF_TEXT_CHARACTERS:
            turns = self._brief_texts
        return await turns.run(client, partial(self._prepare, request, context))

    def close(self) -> None:
        self._brief_texts.close()
        self._short_texts.close()
        self._long_texts.close()

    def _prepare(self, request: PromptedRequest, context: int, check: Check) -> Prompt:
        encoder, chat = self._model.encoder, self._model.chat
        assert encoder and chat
        functions = _functions(request)
        template = chat.tool_template if functions else chat.template
        if request.prompt is not None:
            token_ids = encoder.encode_prompt(request.prompt, context, request.add_special_tokens, check)
        elif request.messages:
            if not template:
                raise InvalidArgument("messages need a chat template, and this model has none; see --chat-template")
            text = template.render(request, open_reply=isinstance(request, GenerateRequest))
            token_ids = encoder.encode_chat(text, context, bool(request.add_special_tokens), check)
        else:
            token_ids = list(request.token_ids)
            check_token_ids("token_ids", token_ids[-_END_TOKENS:], self._model.vocab_size)
        if not isinstance(request, GenerateRequest):
            return Prompt(token_ids)

        syntax = self._syntax(request, functions)
        opening = self._opening(request, syntax, token_ids)
        reasons_first = request.messages or request.constraint_after_reasoning
        constraint = reply_constraint(
            request, self._model, syntax, opening if reasons_first else Opening.CONTINUATION, functions
        )
        constraint = with_budget(constraint, _budget(request, template, syntax), syntax, opening)
        if not request.messages:
            return Prompt(token_ids, constraint)
        return Prompt(token_ids, constraint, _reply_format(request, syntax, opening, functions), syntax.end_ids)

    def _syntax(self, request: GenerateRequest, functions: Functions) -> ReplySyntax:
        encoder, chat = self._model.encoder, self._model.chat
        assert encoder and chat
        for name in request.tool_names:
            if name not in functions:
                raise InvalidArgument(f"tool_choice names {name[:100]}, which is not among the tools")
        if chat.syntax.reads_calls or not functions or request.tool_choice == "none":
            return chat.syntax
        if request.tool_choice == "auto":
            raise InvalidArgument(
                "tools cannot be offered: this model has no known syntax for calls. Give tool_choice required, "
                "or serve it with --tool-call-parser and a --chat-template that lists tools"
            )
        return ReplySyntax(chat.syntax.reasoning, LLAMA, encoder.added_tokens, encoder.special_ids)  # Plain JSON.

    def _opening(self, request: GenerateRequest, syntax: ReplySyntax, token_ids: list[int]) -> Opening:
        encoder = self._model.encoder
        assert encoder
        if request.continue_final_message and (last := request.messages[-1]) and (last.content or last.reasoning):
            return Opening.CONTINUATION if last.content else Opening.REASONING
        symbols = syntax.markers.symbols
        pieces = (symbols.get(i) or encoder.token_bytes(i).decode(errors="replace") for i in token_ids[-_END_TOKENS:])
        return syntax.opening("".join(pieces))


def _budget(request: GenerateRequest, template: ChatTemplate | None, syntax: ReplySyntax) -> int | None:
    """A model that always thinks is stopped at once, if the request wants none."""
    always_thinks = (
        template and syntax.reasoning and not template.has_thinking_switch and syntax.reasoning.open in template.source
    )
    return 0 if always_thinks and wants_thinking(request) is False else request.thinking_token_budget


def _reply_format(request: GenerateRequest, syntax: ReplySyntax, opening: Opening, functions: Functions) -> ReplyFormat:
    offered = {} if request.tool_choice == "none" else functions
    tools = {name: function.get("parameters") or {} for name, function in offered.items()}
    if type(syntax) is ReplySyntax and not (syntax.reasoning or tools):
        return ReplyFormat()
    earlier = sum(len(message.tool_calls) for message in request.messages)
    new_id = syntax.calls.new_id if syntax.calls else new_call_id
    parse = partial(syntax.read, opening=opening, exact=bool(request.constraint_fields))
    return ReplyFormat(parse, syntax.markers, tools, lambda name, index: new_id(name, earlier + index))


def _check_choices(request: GenerateRequest) -> None:
    if request.tool_choice not in _TOOL_CHOICES:
        raise InvalidArgument(f"tool_choice must be one of {', '.join(_TOOL_CHOICES)}")
    if (request.tool_choice == "required" or request.tool_names) and not request.tools:
        raise InvalidArgument("tool_choice needs tools")
    check_count("tool_choice", request.tool_names, limits.MAX_TOOLS)
    if request.thinking_token_budget is not None:
        check_range("thinking_token_budget", request.thinking_token_budget, 0, 2**31 - 1)


def _chat_characters(request: PromptedRequest) -> int:
    """Also makes the checks that take no time."""
    check_count("messages", request.messages, limits.MAX_MESSAGES)
    check_count("tools", request.tools, limits.MAX_TOOLS)
    if (calls := sum(len(message.tool_calls) for message in request.messages)) > limits.MAX_MESSAGES:
        raise InvalidArgument(f"messages have {calls} tool calls; the limit is {limits.MAX_MESSAGES}")
    if not all(message.role for message in request.messages):
        raise InvalidArgument("each of messages needs a role")
    if request.reasoning_effort not in (None, "", *_EFFORTS):
        raise InvalidArgument(f"reasoning_effort must be one of {', '.join(_EFFORTS)}")
    try:
        characters = len(msgspec.json.encode([list(request.tools), request.chat_template_kwargs])) - len("[[],{}]")
    except (RecursionError, UnicodeError) as error:
        raise InvalidArgument(f"tools or chat_template_kwargs cannot be written as JSON: {error}") from error
    for role, content, reasoning, tool_calls, call_id, name in request.messages:
        characters += len(content) + (0 if isinstance(content, str) else sum(map(len, content)))
        characters += len(role) + len(reasoning) + len(call_id) + len(name)
        characters += sum(len(text) for call in tool_calls for text in call)
    return characters


def _functions(request: PromptedRequest) -> dict[str, Mapping[str, Any]]:
    functions: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(request.tools):
        match tool:
            case {"function": {"name": str(name)} as function} if tool.get("type", "function") == "function":
                if not is_name(name) or len(name) > limits.MAX_ID_CHARACTERS:
                    most = limits.MAX_ID_CHARACTERS
                    raise InvalidArgument(
                        f'tools[{index}] needs a name of 1 to {most} characters, without spaces or <>{{}}"'
                    )
                if not isinstance(function.get("parameters") or {}, dict):
                    raise InvalidArgument(f"tools[{index}].function.parameters must be a JSON schema object")
                if functions.setdefault(name, function) != function:
                    raise InvalidArgument(f"tools has two different functions named {name}")
            case _:
                raise InvalidArgument(
                    f'tools[{index}] must be like {{"type": "function", "function": {{"name": ...}}}}'
                )
    return functions
