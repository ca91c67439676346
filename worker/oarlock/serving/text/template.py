"""Runs a checkpoint's chat template through transformers, on messages in the form that this template can take."""

import hashlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from jinja2 import TemplateSyntaxError

from oarlock.core.errors import CheckpointError
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.types import ChatMessage, PromptedRequest, ToolCall

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")
_ASK, _ANSWER = ChatMessage("user", "?"), ChatMessage("assistant", "!")
_TOOL = {"name": "probe", "description": "?", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}


def read_templates(pretrained: Any, defaults: Mapping[str, Any]) -> tuple["ChatTemplate | None", "ChatTemplate | None"]:
    """The one for chats, and the one for chats with tools."""
    sources = pretrained.chat_template or {}
    sources = sources if isinstance(sources, dict) else {"default": sources}
    if not all(isinstance(source, str) for source in sources.values()):
        raise CheckpointError("tokenizer_config.json: chat_template is neither text nor a list of named templates")
    usual, for_tools = (
        ChatTemplate(pretrained, sources[name], defaults) if name in sources else None
        for name in ("default", "tool_use")
    )
    return usual, for_tools or usual


class ChatTemplate:
    """What it can take is found by trying it, once."""

    def __init__(self, pretrained: Any, source: str, defaults: Mapping[str, Any]) -> None:
        from transformers.utils import chat_template_utils as library

        self.source = source
        self._tokens: dict[str, Any] = pretrained.special_tokens_map
        self._run: Any = library.render_jinja_template
        self._defaults = defaults
        try:
            self.variables: frozenset[str] = library._get_template_variables(source)
        except TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template is broken at line {error.lineno}: {error.message}") from error
        self.control_tokens, _ = library._get_control_token_patterns(pretrained._get_control_tokens(source))
        self._mark_text = library.mark_control_tokens
        functions = pretrained.apply_chat_template, library.render_jinja_template
        self._reserved = {name for function in functions for name in inspect.signature(function).parameters}
        self._reserved = self._reserved - {"documents"} | {"messages", "self"}
        self._check_names("--default-chat-template-kwargs", defaults)

        self._takes_later_system = self._takes_parallel_calls = self._takes_long_ids = self._takes_objects = True
        self._roles_with_parts = {"system", "user", "assistant"}
        self._takes_text_with_calls = True
        self.example = ""  # A chat with a tool call, as it writes one.
        self._probe()

    @property
    def has_thinking_switch(self) -> bool:
        return bool(self.variables & set(_THINKING_SWITCHES)) or self._takes_effort_none

    @property
    def _takes_effort_none(self) -> bool:
        return "reasoning_effort" in self.variables and ("'none'" in self.source or '"none"' in self.source)

    def render(self, request: PromptedRequest, open_reply: bool) -> str:
        """Control tokens in the caller's text come out marked, for TextEncoder.encode_chat."""
        options = self._options(request)
        last = request.messages[-1]
        if request.continue_final_message:
            if request.add_generation_prompt:
                raise InvalidArgument("continue_final_message and add_generation_prompt cannot both be true")
            options["continue_final_message"] = "reasoning_content" if last.reasoning and not last.content else True
        elif open_reply if request.add_generation_prompt is None else request.add_generation_prompt:
            options["add_generation_prompt"] = True
        try:
            try:
                return self._render(request.messages, request.tools, options)
            except Exception:
                with suppress(Exception):
                    return self._render(_one_voice(request.messages), [*map(_in_full, request.tools)], options)
                raise
        except Exception as error:  # A template is a program, and may raise anything.
            cause = "they are nested too deeply" if isinstance(error, RecursionError) else str(error).partition("\n")[0]
            raise InvalidArgument(f"messages were refused by the chat template: {cause}") from error

    def _options(self, request: PromptedRequest) -> dict[str, Any]:
        given = request.chat_template_kwargs
        self._check_names("chat_template_kwargs", given)
        if given.get("documents") and "documents" not in self.variables:
            raise InvalidArgument("documents cannot be used: this model's chat template has no place for them")
        options = dict(self._defaults)
        effort, thinking = request.reasoning_effort, wants_thinking(request)
        if effort == "none" or request.thinking is False:
            effort = "none" if self._takes_effort_none else None if self.has_thinking_switch else "low"
        if effort and "reasoning_effort" in self.variables:
            options["reasoning_effort"] = effort
        if thinking is None:  # Families name the switch differently, and either name serves for both.
            thinking = next((options[name] for name in _THINKING_SWITCHES if name in options), None)
        if thinking is not None:
            options |= dict.fromkeys(_THINKING_SWITCHES, thinking)
        return options | dict(given)

    def _check_names(self, field: str, options: Mapping[str, Any]) -> None:
        if names := options.keys() & self._reserved:
            raise InvalidArgument(f"{field} cannot set {min(names)}")

    def _render(self, messages: Sequence[ChatMessage], tools: Sequence[Any], options: dict[str, Any]) -> str:
        if not self._takes_later_system:
            messages = _system_first(messages)
        if not self._takes_parallel_calls:
            messages = _one_call_a_turn(messages)
        # This is the middle of apply_chat_template, whose beginning would drop a null content.
        chat, options = self._mark([self._as_dict(message) for message in messages]), self._mark(options)
        [text], _ = self._run([chat], self._mark(tools) or None, chat_template=self.source, **self._tokens | options)
        return str(text)

    def _mark(self, value: Any) -> Any:
        """transformers' own pass leaves keys out."""
        if isinstance(value, str) and value.isascii() and not self.control_tokens.search(value):
            return value
        if isinstance(value, Mapping):
            return {self._mark(key): self._mark(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._mark(item) for item in value]
        return self._mark_text(value, self.control_tokens)

    def _as_dict(self, message: ChatMessage) -> dict[str, Any]:
        role = "system" if message.role == "developer" and "developer" not in self.source else message.role
        fields = {"role": role, "content": self._content(message)}
        if message.reasoning:
            fields["reasoning_content"] = message.reasoning
        if message.tool_calls:
            fields["tool_calls"] = [self._call(call) for call in message.tool_calls]
            fields["content"] = fields["content"] if self._takes_text_with_calls else None
        if message.tool_call_id:
            fields["tool_call_id"] = self._id(message.tool_call_id)
        return fields | {"name": message.name} if message.name else fields

    def _content(self, message: ChatMessage) -> Any:
        if isinstance(parts := message.content, str):
            return parts
        # A template that joins parts must not make a control token of them.
        joins = ("".join(parts), "".join(part.strip() for part in parts))
        if (
            len(parts) > 1
            and message.role in self._roles_with_parts
            and not any(map(self.control_tokens.search, joins))
        ):
            return [{"type": "text", "text": part} for part in parts]
        return "\n".join(parts)

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments: Any = "{}" if call.arguments.strip() in ("", "null") else call.arguments
        with suppress(ValueError):  # A call that was cut short stays text.
            arguments = json.loads(arguments) if self._takes_objects else arguments
        fields = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return {"id": self._id(call.id)} | fields if call.id else fields

    def _id(self, call_id: str) -> str:
        if self._takes_long_ids or _SHORT_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    def _probe(self) -> None:
        def rendered(*messages: ChatMessage) -> str:
            try:
                return self._render(messages, [{"type": "function", "function": _TOOL}], dict(self._defaults))
            except Exception:
                return ""

        def loop(*ids: str) -> str:
            calls = [ToolCall(call_id, "probe", f'{{"a": "argument-{call_id}"}}') for call_id in ids]
            results = [ChatMessage("tool", "!", tool_call_id=call_id) for call_id in ids]
            return rendered(_ASK, ChatMessage("assistant", tool_calls=calls), *results)

        # DeepSeek's add the arguments to a string, and the oldest write calls only where the content is null.
        for form in (*product((True, False), repeat=2), (True, True)):
            self._takes_objects, self._takes_text_with_calls = form
            self.example = loop("123456789")
            if "argument-123456789" in self.example:
                break
        if "argument-123456789" in self.example:
            self._takes_long_ids = bool(loop("call_with_a_long_id"))
            self._takes_parallel_calls = "argument-987654321" in loop("123456789", "987654321")
        if "early" in rendered(ChatMessage("system", "early"), _ASK):
            self._takes_later_system = "belated" in rendered(_ASK, _ANSWER, ChatMessage("system", "belated"), _ASK)
        for role, before, after in (("system", [], [_ASK]), ("user", [], []), ("assistant", [_ASK], [_ASK])):
            text = rendered(*before, ChatMessage(role, ["part-one", "part-two"]), *after)
            if not re.search(r"part-one\s*part-two", text):
                self._roles_with_parts.remove(role)


def wants_thinking(request: PromptedRequest) -> bool | None:
    """None leaves it to the server's defaults and the template."""
    for name in _THINKING_SWITCHES:
        if isinstance(switch := request.chat_template_kwargs.get(name), bool):
            return switch
    if request.thinking is None and request.reasoning_effort:
        return request.reasoning_effort != "none"
    return request.thinking


def _system_first(messages: Sequence[ChatMessage]) -> Sequence[ChatMessage]:
    """For a template that would refuse a later system message, or drop it."""
    instructions = [message for message in messages if message.role in ("system", "developer")]
    if not instructions or instructions == [messages[0]]:
        return messages
    texts = [each.content if isinstance(each.content, str) else "\n".join(each.content) for each in instructions]
    others = [message for message in messages if message.role not in ("system", "developer")]
    return [ChatMessage("system", "\n\n".join(texts)), *others]


def _one_call_a_turn(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Puts each of a turn's calls just before its result."""
    spread: list[ChatMessage] = []
    waiting: list[ChatMessage] = []  # Last first.
    for message in messages:
        if message.role == "tool" and waiting:
            index = next((i for i, turn in enumerate(waiting) if turn.tool_calls[0].id == message.tool_call_id), -1)
            spread += [waiting.pop(index), message]
            continue
        spread += reversed(waiting)
        if len(message.tool_calls) > 1:
            first, *others = message.tool_calls
            waiting = [ChatMessage(message.role, tool_calls=[call]) for call in reversed(others)]
            waiting.append(message._replace(tool_calls=[first]))
        else:
            waiting = []
            spread.append(message)
    return spread + waiting[::-1]


def _one_voice(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """gpt-oss's template refuses a call with both text and reasoning, and shows either as reasoning."""
    return [
        each._replace(content="", reasoning=f"{each.reasoning}\n{''.join(each.content)}")
        if each.tool_calls and each.reasoning and each.content
        else each
        for each in messages
    ]


def _in_full(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Some templates fail on a tool that leaves out what is optional."""
    function: dict[str, Any] = {"name": "", "description": ""} | dict(tool["function"])
    function["description"] = function["description"] or ""
    function["parameters"] = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    return {"type": "function", "function": function}
