"""Replies as plain Python values."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from oarlock.api import generation_pb2 as pb

TopLogprobs = dict[int, float]  # Token id to logprob, likeliest first.


@dataclass(slots=True)
class ToolCall:
    """In a stream, what one call has gained: only its first piece has the id and the name."""

    index: int
    id: str
    name: str
    arguments: str  # JSON.


@dataclass(slots=True)
class Completion:
    """One choice, or in a stream what it has gained since its previous chunk."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]
    finish_reason: str | None  # "stop", "length" or "tool_calls"; None until the last chunk.
    prompt_tokens: int
    cached_tokens: int
    prompt: "Score | None"  # With prompt_logprobs: in a stream's first chunk, or a Generation.
    reasoning: str
    reasoning_tokens: int
    tool_calls: list[ToolCall]

    @property
    def message(self) -> dict[str, Any]:
        """A whole choice as the assistant's turn, to add to `messages`."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in optional.items() if value}


@dataclass(slots=True)
class Generation(Completion):
    """The first choice, with all of them in `choices`."""

    choices: list[Completion]


@dataclass(slots=True)
class Score:
    token_ids: list[int]
    logprobs: list[float]  # One for each token after the first.
    top_logprobs: list[TopLogprobs]


def read_completion(message: pb.Completion) -> Completion:
    return Completion(
        message.index,
        message.text,
        message.token_ids[:],
        message.logprobs[:],
        _read_top(message.top_logprobs[:]),
        message.finish_reason or None,
        message.prompt_tokens,
        message.cached_tokens,
        read_score(message.prompt) if message.HasField("prompt") else None,
        message.reasoning,
        message.reasoning_tokens,
        [ToolCall(call.index, call.id, call.name, call.arguments) for call in message.tool_calls],
    )


def read_generation(message: pb.GenerateResponse) -> Generation:
    choices = [read_completion(choice) for choice in message.choices]
    first = {name: getattr(choices[0], name) for name in Completion.__dataclass_fields__}
    first["prompt"] = next((choice.prompt for choice in choices if choice.prompt), None)
    return Generation(**first, choices=choices)


def read_score(message: pb.ScoreResponse) -> Score:
    return Score(message.token_ids[:], message.logprobs[:], _read_top(message.top_logprobs))


def _read_top(positions: Iterable[pb.TopLogprobs]) -> list[TopLogprobs]:
    return [dict(zip(top.token_ids, top.logprobs, strict=True)) for top in positions]
