"""OpenAI's Responses. The server keeps nothing between calls, so each brings its whole conversation."""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec

from oarlock.frontends.http.apis.blocks import Block, BlocksExchange
from oarlock.frontends.http.apis.conversation import (
    ConversationOptions,
    as_parts,
    entries,
    function_tool,
    read_content,
    read_tool_choice,
    simplest,
)
from oarlock.frontends.http.apis.exchange import Json, sse
from oarlock.frontends.http.apis.logprobs import TokenWriter
from oarlock.frontends.http.apis.options import format_schema
from oarlock.frontends.http.body import Body
from oarlock.frontends.http.errors import openai_error
from oarlock.serving.errors import CallError, InvalidArgument
from oarlock.serving.service import Service
from oarlock.serving.types import ChatMessage, CompletionEvent, ToolCall

_STATELESS = "the server stores nothing, so send the whole conversation as input"
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Item(msgspec.Struct):
    """The fields of every kind of item that we read."""

    type: str | None = None
    role: str | None = None
    content: str | list[Any] | None = None
    summary: list[Any] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[Any] | None = None


class _Tool(msgspec.Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Reasoning(Body):
    harmless: ClassVar[frozenset[str]] = frozenset(["summary", "generate_summary"])  # The reasoning comes whole.
    neutral: ClassVar[dict[str, Any]] = {"context": "auto", "mode": "standard"}

    effort: str | None = None


class _Text(Body):
    neutral: ClassVar[dict[str, Any]] = {"verbosity": "medium"}

    format: dict[str, Any] | None = None


class _Body(ConversationOptions, kw_only=True):
    # max_tool_calls counts only built-in tools.
    harmless: ClassVar[frozenset[str]] = ConversationOptions.harmless | {"stream_options", "max_tool_calls"}
    neutral: ClassVar[dict[str, Any]] = ConversationOptions.neutral | {
        "store": False,
        "background": False,
        "truncation": "disabled",
        "context_management": [],
    }
    advice: ClassVar[dict[str, str]] = ConversationOptions.advice | dict.fromkeys(
        ["store", "previous_response_id", "conversation", "background", "prompt"], _STATELESS
    )

    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = None
    include: list[str] = []
    top_logprobs: int = 0
    reasoning: dict[str, Any] = {}
    text: dict[str, Any] = {}
    tools: list[Any] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True


class Response(BlocksExchange):
    method, id_prefix = "http.Responses", "resp_"

    def __init__(self, service: Service, fields: Json) -> None:
        super().__init__(service, fields)
        body = _Body.read(fields)
        logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        request = self.request(
            body,
            messages=_read_input(body.instructions, body.input),
            tools=[_read_tool(*entry) for entry in entries("tools", body.tools, _Tool)],
            max_tokens=body.max_output_tokens,
            logprobs=body.top_logprobs if logprobs else None,
            reasoning_effort=_Reasoning.read(body.reasoning, "reasoning").effort,
            json_schema=format_schema("text.format", _Text.read(body.text, "text").format),
            **read_tool_choice(body.tool_choice, body.parallel_tool_calls),
        )
        self.requests = [request]
        repeated = ("instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice")
        self._repeated = {name: getattr(body, name) for name in (*repeated, "parallel_tool_calls", "top_logprobs")}
        self._repeated |= {
            "metadata": fields.get("metadata") or {},
            "reasoning": body.reasoning or None,
            "text": {"format": {"type": "text"}} | body.text,
        }
        self._tokens = TokenWriter(self.encoder, request)
        self._logprobs: dict[int, list[msgspec.Raw]] = {}  # By text block.
        self._unsent_logprobs: list[msgspec.Raw] = []
        self._sequence = itertools.count()

    def changes(self, event: CompletionEvent) -> Iterator[Json]:
        if event.logprobs:
            self._unsent_logprobs += self._tokens.entries(event)
        return super().changes(event)

    def pieces(self, event: CompletionEvent) -> Iterator[bytes]:
        return map(self._send, self.changes(event))

    def ending(self, error: CallError | None) -> Iterator[bytes]:
        if error:
            failure = {"code": "server_error", "message": openai_error(error)["error"]["message"]}
            response = self._response("failed") | {"error": failure}
        else:
            response = self.finished()
        yield self._send({"type": f"response.{response['status']}", "response": response})

    def start(self) -> Iterator[Json]:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._response("in_progress")}

    def open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        if block.kind == "call":
            yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
            return
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item | {"content": []}}
        yield self._about(block, "content_part.added", part=item["content"][0])

    def extend(self, block: Block, piece: str) -> Iterator[Json]:
        change = self._about(block, f"{_STREAMED_NAMES[block.kind]}.delta", delta=piece)
        yield change | {"logprobs": self._take_logprobs(block)} if block.kind == "text" else change

    def close(self, block: Block) -> Iterator[Json]:
        if block.kind == "text" and block is self.blocks[-1]:
            self._take_logprobs(block)
        item, done = self._item(block), f"{_STREAMED_NAMES[block.kind]}.done"
        if block.kind == "call":
            yield self._about(block, done, name=block.name, arguments=item["arguments"])
        else:
            [part] = item["content"]
            yield self._about(block, done, **{key: part[key] for key in ("text", "logprobs") if key in part})
            yield self._about(block, "content_part.done", part=part)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def finished(self) -> Json:
        cut = self.was_cut(self.blocks[-1])
        if texts := [block for block in self.blocks if block.kind == "text"]:
            self._take_logprobs(texts[-1])  # Those of calls after it.
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": self.prompt_tokens + self.output_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        identity = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model}
        empty: Json = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return identity | {"status": status, "store": False, "truncation": "disabled"} | empty | self._repeated

    def _item(self, block: Block, status: str | None = None) -> Json:
        item = {"id": self._item_id(block), "status": status or ("incomplete" if self.was_cut(block) else "completed")}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        part: Json = {"type": _STREAMED_NAMES[block.kind], "text": block.text}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        part |= {"annotations": [], "logprobs": self._logprobs.get(block.index, [])}
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id.removeprefix(self.id_prefix)}{block.index}"

    def _about(self, block: Block, change: str, **fields: Any) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return {"type": f"response.{change}"} | place | ({} if block.kind == "call" else {"content_index": 0}) | fields

    def _take_logprobs(self, block: Block) -> list[msgspec.Raw]:
        taken, self._unsent_logprobs = self._unsent_logprobs, []
        self._logprobs.setdefault(block.index, []).extend(taken)
        return taken

    def _send(self, change: Json) -> bytes:
        return sse(change | {"sequence_number": next(self._sequence)}, named=True)


def _read_tool(path: str, tool: _Tool) -> Json:
    if tool.type != "function":
        raise InvalidArgument(f"{path}: type={tool.type!r} is not supported; tools may be only functions")
    return function_tool(tool.name, tool.description, tool.parameters, tool.strict)


def _read_input(instructions: str | None, items: str | list[Any]) -> list[ChatMessage]:
    """A turn of the assistant's is several items, and one message."""
    turns = [[ChatMessage("system", instructions)]] if instructions else []
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    for path, item in entries("input", items, _Item):
        message = _read_item(path, item)
        if turns and _continues(turns[-1][-1], message, leads=len(turns) == 1):
            turns[-1].append(message)
        else:
            turns.append([message])
    if not turns:
        raise InvalidArgument("input is empty")
    return [_joined(turn) if len(turn) > 1 else turn[0] for turn in turns]


def _continues(last: ChatMessage, message: ChatMessage, leads: bool) -> bool:
    if last.role == message.role == "assistant":
        return not (message.reasoning and (last.content or last.tool_calls))
    return leads and {last.role, message.role} <= {"system", "developer"}  # Many templates take only one.


def _joined(turn: list[ChatMessage]) -> ChatMessage:
    return ChatMessage(
        turn[0].role,
        simplest([part for each in turn for part in as_parts(each.content)]),
        reasoning="".join(each.reasoning for each in turn),
        tool_calls=[call for each in turn for call in each.tool_calls],
    )


def _read_item(path: str, item: _Item) -> ChatMessage:
    match item.type or "message":
        case "message" if item.role:
            if item.content is None and item.role == "user":
                raise InvalidArgument(f"{path} has no content")
            return ChatMessage(item.role, read_content(f"{path}.content", item.content))
        case "reasoning":
            parts = as_parts(read_content(f"{path}.content", item.content or item.summary))
            return ChatMessage("assistant", "", reasoning="\n".join(parts))
        case "function_call":
            call = ToolCall(item.call_id or "", item.name or "", item.arguments or "")
            return ChatMessage("assistant", "", tool_calls=[call])
        case "function_call_output":
            return ChatMessage("tool", read_content(f"{path}.output", item.output), tool_call_id=item.call_id or "")
        case "message" | "item_reference":
            raise InvalidArgument(f"{path} is an item_reference, or has no role; {_STATELESS}")
    raise InvalidArgument(f"{path}: type={item.type!r} is not supported")
