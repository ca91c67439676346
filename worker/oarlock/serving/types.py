"""What a front end asks of the Service, and the events that it gets back. docs/api.md gives each field's meaning."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import Struct

from oarlock.serving.errors import InvalidArgument

ANY_OBJECT = '{"type": "object"}'  # The schema of an API's JSON mode.
CONSTRAINT_FIELDS = ("json_schema", "regex", "choices", "grammar", "structural_tag")


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON text. Nothing reads as an empty object.


class ChatMessage(NamedTuple):
    role: str
    content: str | Sequence[str] = ""  # Text, or parts of text.
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    name: str = ""


class PromptedRequest(Struct, frozen=True, kw_only=True):
    """Values are as the caller sent them, and the Service checks them. None takes the default."""

    prompt: str | None = None  # Exactly one of this and the next two.
    token_ids: Sequence[int] = ()
    messages: Sequence[ChatMessage] = ()
    logprobs: int | None = None
    adapter: str = ""
    priority: int = 0
    add_special_tokens: bool | None = None
    # The rest are for `messages`.
    tools: Sequence[Mapping[str, Any]] = ()  # As in Chat Completions. The order of keys reaches the prompt.
    chat_template_kwargs: Mapping[str, Any] = {}
    thinking: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @property
    def input_field(self) -> str:
        forms = {"prompt": self.prompt is not None, "token_ids": self.token_ids, "messages": self.messages}
        if len(given := [field for field, value in forms.items() if value]) != 1:
            found = " and ".join(given) or "none, or an empty list"
            raise InvalidArgument(f"give exactly one of prompt, token_ids and messages; the request has {found}")
        return given[0]


class ScoreRequest(PromptedRequest, frozen=True, kw_only=True):
    pass


class GenerateRequest(PromptedRequest, frozen=True, kw_only=True):
    stream: bool = False  # Without it, each choice is one event.
    max_tokens: int | None = None
    min_tokens: int = 0
    prompt_logprobs: int | None = None  # With it, max_tokens may be 0.
    n: int | None = None
    seed: int | None = None  # Unsigned, 64 bits.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = {}
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    cache_salt: str = ""
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    tool_choice: str = "auto"  # Or "none" or "required".
    tool_names: Sequence[str] = ()  # If any, only these may be called.
    parallel_tool_calls: bool = True
    thinking_token_budget: int | None = None
    json_schema: str | None = None  # At most one of this and the next four.
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None
    constraint_after_reasoning: bool = False  # As it always is for `messages`.

    @property
    def constraint_fields(self) -> list[str]:
        return [field for field in CONSTRAINT_FIELDS if getattr(self, field) is not None]


class Logprobs:
    """Of a run of tokens. In flat arrays, since a reply may hold millions, and objects would take ten times as much."""

    def __init__(self) -> None:
        self.chosen = array("d")
        self._top_ids, self._top_logprobs, self._top_offsets = array("i"), array("d"), array("i", [0])

    def add_top(self, top: list[tuple[int, float]]) -> None:
        token_ids, logprobs = zip(*top, strict=True)
        self._top_ids.extend(token_ids)
        self._top_logprobs.extend(logprobs)
        self._top_offsets.append(len(self._top_ids))

    def top(self) -> Iterator[tuple[list[int], list[float]]]:
        """For each token, the likeliest ids and their logprobs. Nothing, if none were asked for."""
        for start, end in pairwise(self._top_offsets):
            yield self._top_ids[start:end].tolist(), self._top_logprobs[start:end].tolist()


class Scores(NamedTuple):
    token_ids: list[int]
    logprobs: Logprobs | None  # Of each token after the first.


class ToolCallDelta(Struct):
    """What one call has gained. An event has at most one for each call."""

    index: int  # Among the choice's calls.
    id: str  # This and the next are empty after the call's first delta.
    name: str
    arguments: str  # A piece of JSON text.


class CompletionEvent(Struct, frozen=True):
    """What one choice has gained since its last event: reasoning, then text, then tool calls."""

    index: int
    text: str  # It may trail token_ids, while a character or a stop string is incomplete.
    token_ids: list[int]
    logprobs: Logprobs | None
    prompt_tokens: int
    cached_tokens: int
    finish_reason: str  # "stop", "length" or "tool_calls" in the choice's last event; empty before.
    matched_stop: str  # The stop string that ended it, if one did.
    reasoning: str = ""
    reasoning_tokens: int = 0  # How many of token_ids are reasoning.
    tool_calls: Sequence[ToolCallDelta] = ()
    prompt: Scores | None = None  # In the call's first event, if prompt_logprobs was given.
