"""Anthropic's Messages."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar, Literal

import msgspec

from oarlock.frontends.http.apis.blocks import Block, BlocksExchange
from oarlock.frontends.http.apis.conversation import (
    ConversationOptions,
    as_parts,
    entries,
    function_tool,
    read_content,
    simplest,
)
from oarlock.frontends.http.apis.exchange import Json, sse
from oarlock.frontends.http.apis.options import format_schema, json_text
from oarlock.frontends.http.body import Body
from oarlock.frontends.http.errors import anthropic_error
from oarlock.serving.errors import CallError, InvalidArgument
from oarlock.serving.service import Service
from oarlock.serving.types import ChatMessage, CompletionEvent, ToolCall

_BILLING_HEADER = "x-anthropic-billing-header:"  # A system block that differs in each call, and would defeat the cache.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _Block(msgspec.Struct):
    """The fields of every kind of block that we read."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Any = None
    is_error: bool | None = None


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[Any] | None = None


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def fields(self) -> Json:
        named = self.type == "tool"
        return {
            "tool_choice": self.type if self.type in ("auto", "none") else "required",
            "tool_names": [self.name] if named else [],
            "parallel_tool_calls": not (named or self.disable_parallel_tool_use),
        }


class _Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _OutputConfig(Body):
    effort: str | None = None
    format: dict[str, Any] | None = None


class _Body(ConversationOptions, kw_only=True):
    harmless: ClassVar[frozenset[str]] = ConversationOptions.harmless | {
        "cache_control", "diagnostics", "inference_geo", "speed", "user_profile_id", "workspace_id",
    }  # fmt: skip
    neutral: ClassVar[dict[str, Any]] = ConversationOptions.neutral | {
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "mcp_servers": [],
    }

    messages: list[Any]
    system: str | list[Any] | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] = []
    tools: list[Any] = []
    tool_choice: dict[str, Any] = {}
    thinking: dict[str, Any] = {}
    output_config: dict[str, Any] = {}
    output_format: dict[str, Any] | None = None


class Message(BlocksExchange):
    method, id_prefix = "http.Messages", "msg_"

    def __init__(self, service: Service, fields: Json) -> None:
        super().__init__(service, fields)
        body = _Body.read(fields)
        thinking, output = (
            _Thinking.read(body.thinking, "thinking"),
            _OutputConfig.read(body.output_config, "output_config"),
        )
        body.stop = [*as_parts(body.stop), *body.stop_sequences]
        if thinking.budget_tokens is not None:
            body.thinking_token_budget = thinking.budget_tokens
        messages = _read_conversation(body.system, body.messages)
        request = self.request(
            body,
            messages=messages,
            continue_final_message=messages[-1].role == "assistant",
            tools=[_read_tool(*entry) for entry in entries("tools", body.tools, _Tool)],
            max_tokens=body.max_tokens,
            thinking=thinking.type and thinking.type != "disabled",
            reasoning_effort=output.effort,
            json_schema=format_schema("output_config.format", output.format or body.output_format),
            **_ToolChoice.read(body.tool_choice, "tool_choice").fields(),
        )
        self.requests = [request]
        self._shows_thinking = thinking.display != "omitted"

    def pieces(self, event: CompletionEvent) -> Iterator[bytes]:
        return (sse(change, named=True) for change in self.changes(event))

    def ending(self, error: CallError | None) -> Iterator[bytes]:
        if error:
            yield sse(anthropic_error(error), named=True)
        else:
            yield sse({"type": "message_delta", "delta": self._stop(), "usage": self._usage()}, named=True)
            yield sse({"type": "message_stop"}, named=True)

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([]) | {"stop_reason": None, "stop_sequence": None}}

    def open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def extend(self, block: Block, piece: str) -> Iterator[Json]:
        if block.kind != "reasoning" or self._shows_thinking:
            kind, key = _DELTAS[block.kind]
            yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": self.id}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self) -> Json:
        return self._message([self._content(block) for block in self.blocks]) | self._stop()

    def _content(self, block: Block) -> Json:
        text = block.text
        if block.kind == "reasoning":  # Some clients drop a block that has no signature. We never check one.
            return {"type": "thinking", "thinking": text * self._shows_thinking, "signature": text and self.id}
        if block.kind == "call":
            call = {"type": "tool_use", "id": block.call_id, "name": block.name}
            with suppress(ValueError, RecursionError):
                return call | {"input": msgspec.json.decode(text or "{}", type=dict[str, Any])}
            if self.was_cut(block):
                return call | {"input": {}}
        return {"type": "text", "text": text}  # Also arguments that are no JSON object, so that none runs without them.

    def _message(self, content: list[Json]) -> Json:
        identity = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return identity | {"content": content, "usage": self._usage()}

    def _stop(self) -> Json:
        assert self.last
        usual = "stop_sequence" if self.last.matched_stop else "end_turn"
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(self.last.finish_reason, usual)
        return {"stop_reason": reason, "stop_sequence": self.last.matched_stop or None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }


def _read_tool(path: str, tool: _Tool) -> Json:
    if tool.type not in (None, "custom"):
        raise InvalidArgument(f"{path}: type={tool.type!r} is not supported; tools may be only the caller's own")
    if tool.input_examples:
        raise InvalidArgument(f"{path}.input_examples is not supported; put them in the description")
    return function_tool(tool.name, tool.description, tool.input_schema, tool.strict)


def _read_conversation(system: str | list[Any] | None, turns: list[Any]) -> list[ChatMessage]:
    if not turns:
        raise InvalidArgument("messages is empty")
    parts = [part for part in as_parts(read_content("system", system)) if not part.startswith(_BILLING_HEADER)]
    messages = [ChatMessage("system", simplest(parts))] if parts else []
    for path, turn in entries("messages", turns, _Turn):
        if isinstance(turn.content, str):
            messages.append(ChatMessage(turn.role, turn.content))
        else:
            messages += _read_blocks(f"{path}.content", turn.role, turn.content)
    return messages


def _read_blocks(field: str, role: str, blocks: list[Any]) -> list[ChatMessage]:
    """A message for each tool's result, and then one for the rest."""
    results, texts, thoughts, calls = [], [], [], []
    for path, block in entries(field, blocks, _Block):
        match block.type, role:
            case "text", _:
                texts.append(block.text)
            case "thinking" | "redacted_thinking", "assistant":
                thoughts.append(block.thinking)
            case "tool_use", "assistant":
                calls.append(ToolCall(block.id, block.name, json_text(block.input)))
            case "tool_result", "user" if isinstance(block.content, str | list | None):
                parts = as_parts(read_content(f"{path}.content", block.content))
                if block.is_error:  # Templates have no other place for it.
                    parts[:1] = ["Error: " + "".join(parts[:1])]
                results.append(ChatMessage("tool", simplest(parts), tool_call_id=block.tool_use_id))
            case _:
                raise InvalidArgument(f"{path}: type={block.type!r} is not supported in a turn of the {role}'s")
    if results and not texts:
        return results
    return [*results, ChatMessage(role, simplest(texts), reasoning="".join(thoughts), tool_calls=calls)]
