"""What a front end asks of the Service, and the events that it gets back. docs/api.md gives each field's meaning."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, get_args

from msgspec import Struct

from oarlock.core.requests import ConstraintKind

ANY_OBJECT = '{"type": "object"}'  # The schema of an API's JSON mode.
CONSTRAINT_KINDS: tuple[ConstraintKind, ...] = get_args(ConstraintKind)


class ChatMessage(NamedTuple):
    role: str
    content: str


class PromptedRequest(Struct, frozen=True, kw_only=True):
    """Values are as the caller sent them, and the Service checks them. None takes the default."""

    prompt: str | None = None  # Exactly one of this and the next two.
    token_ids: Sequence[int] = ()
    messages: Sequence[ChatMessage] = ()
    logprobs: int | None = None
    adapter: str = ""
    priority: int = 0


class ScoreRequest(PromptedRequest, frozen=True, kw_only=True):
    pass


class GenerateRequest(PromptedRequest, frozen=True, kw_only=True):
    stream: bool = False  # Without it, each choice is one event.
    max_tokens: int | None = None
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
    json_schema: str | None = None  # At most one of this and the next three.
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None

    @property
    def constraint_kinds(self) -> list[ConstraintKind]:
        return [kind for kind in CONSTRAINT_KINDS if getattr(self, kind) is not None]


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


class CompletionEvent(Struct, frozen=True):
    """What one choice has gained since its last event."""

    index: int
    text: str  # It may trail token_ids, while a character or a stop string is incomplete.
    token_ids: list[int]
    logprobs: Logprobs | None
    prompt_tokens: int
    cached_tokens: int
    finish_reason: str  # "stop" or "length" in the choice's last event; empty before.
    matched_stop: str  # The stop string that ended it, if one did.


class Scores(NamedTuple):
    token_ids: list[int]
    logprobs: Logprobs | None  # Of each token after the first.
