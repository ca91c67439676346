"""OpenAI's Chat Completions."""

from typing import Any, ClassVar, Literal

import msgspec

from oarlock.frontends.http.apis.choices import ChoicesExchange
from oarlock.frontends.http.apis.conversation import ConversationOptions, entries, read_content, read_tool_choice
from oarlock.frontends.http.apis.exchange import Json
from oarlock.frontends.http.apis.options import format_schema, json_text
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.service import Service
from oarlock.serving.types import ChatMessage, CompletionEvent, ToolCall, ToolCallDelta


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None
    type: Literal["function"] | None = None


class _Message(msgspec.Struct):
    """Clients send our replies back with keys of their own, so others are passed over."""

    role: str
    content: str | list[Any] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    function_call: Any = None
    audio: Any = None


class ChatBody(ConversationOptions, kw_only=True):
    harmless: ClassVar[frozenset[str]] = ConversationOptions.harmless | {"store", "prediction"}
    neutral: ClassVar[dict[str, Any]] = ConversationOptions.neutral | {
        "echo": False,
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
    }
    advice: ClassVar[dict[str, str]] = ConversationOptions.advice | {
        "functions": "use tools",
        "function_call": "use tool_choice",
    }

    messages: list[Any]
    n: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: int | None = None
    response_format: dict[str, Any] | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    documents: list[Any] | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    stream_options: dict[str, Any] = {}
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def prompt(self) -> dict[str, Any]:
        """The fields that make the prompt."""
        documents = {"documents": self.documents} if self.documents else {}
        if not self.messages:
            raise InvalidArgument("messages is empty")
        return {
            "messages": [_read_message(*entry) for entry in entries("messages", self.messages, _Message)],
            "tools": self.tools,
            "chat_template_kwargs": self.chat_template_kwargs | documents,
            "reasoning_effort": self.reasoning_effort,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }


class ChatCompletion(ChoicesExchange):
    method, id_prefix = "http.ChatCompletions", "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, fields: Json) -> None:
        super().__init__(service, fields)
        body = ChatBody.read(fields)
        if body.top_logprobs and not body.logprobs:
            raise InvalidArgument("top_logprobs needs logprobs to be true")
        request = self.request(
            body,
            n=body.n,
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
            json_schema=format_schema("response_format", body.response_format),
            **body.prompt(),
            **read_tool_choice(body.tool_choice, body.parallel_tool_calls),
        )
        self.requests = [request]
        self.prompt_entries = 0 if body.prompt_logprobs is None else 1 + body.prompt_logprobs
        self._include_reasoning = body.include_reasoning
        self.read_reply_options(body)

    def choice(self, event: CompletionEvent, first: bool) -> Json:
        stream = self.stream
        message: Json = {"role": "assistant", "content": ""} if first else {}
        if event.text:
            message["content"] = event.text
        elif not stream and (event.tool_calls or event.reasoning):
            message["content"] = None
        if event.reasoning and self._include_reasoning:  # Clients know it by one name or the other.
            message["reasoning"] = message["reasoning_content"] = event.reasoning
        if event.tool_calls:
            message["tool_calls"] = [_write_call(call, stream) for call in event.tool_calls]
        logprobs = {"content": self.tokens.entries(event)} if event.logprobs else None
        return {"index": event.index, "delta" if stream else "message": message, "logprobs": logprobs}

    def prompt_fields(self) -> Json:
        fields: Json = {"prompt_token_ids": self.prompts[0].token_ids} if self.return_token_ids else {}
        if self.requests[0].prompt_logprobs is not None:
            fields["prompt_logprobs"] = self.tokens.prompt_logprobs(self.prompts[0])
        return fields


def _read_message(path: str, message: _Message) -> ChatMessage:
    for field in ("function_call", "audio"):
        if getattr(message, field):
            raise InvalidArgument(f"{path}.{field} is not supported")
    if message.content is None and message.role == "user":
        raise InvalidArgument(f"{path} has no content")
    calls = [
        ToolCall(call.id or "", call.function.name, _arguments_text(call.function.arguments))
        for _, call in entries(f"{path}.tool_calls", message.tool_calls or [], _Call)
    ]
    return ChatMessage(
        message.role,
        read_content(f"{path}.content", message.content or message.refusal),
        reasoning=message.reasoning or message.reasoning_content or "",
        tool_calls=calls,
        tool_call_id=message.tool_call_id or "",
        name=message.name or "",
    )


def _arguments_text(arguments: str | dict[str, Any] | None) -> str:
    return json_text(arguments) if isinstance(arguments, dict) else arguments or ""


def _write_call(call: ToolCallDelta, stream: bool) -> Json:
    written: Json = {"index": call.index} if stream else {}
    if not call.id:
        return written | {"function": {"arguments": call.arguments}}
    return written | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
