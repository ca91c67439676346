"""What is timed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from oarlock.client.requests import GenerateOptions

SHORT, LONG = 16, 144  # New tokens of the two runs whose difference gives a step's time.

AGENT_TURNS, AGENT_TURN_TOKENS = 4, 500  # What each chat adds to the system prompt, besides its replies.

Kind = Literal[
    "step", "context", "sampling", "first-token", "throughput", "agents", "stall", "load", "long-load",
    "structured", "text", "http",
]  # fmt: skip
TOKENIZED_KINDS = ("structured", "text", "http")

_GREEDY = GenerateOptions(temperature=0, top_p=1, top_k=0, repetition_penalty=1, ignore_eos=True)
_RANDOM: GenerateOptions = {**_GREEDY, "temperature": 1}  # A greedy random model would repeat one token.
_ROWER = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "seat": {"enum": ["bow", "stroke", "cox"]},
    "retired": {"type": "boolean"},
}
_CREW = {  # No stream gets to its end.
    "type": "array",
    "minItems": 100,
    "items": {"type": "object", "properties": _ROWER, "required": list(_ROWER), "additionalProperties": False},
}
_SAMPLINGS: dict[str, GenerateOptions] = {
    "": _GREEDY,
    "top-p": {**_GREEDY, "temperature": 0.7, "top_p": 0.9},
    "penalties": {**_GREEDY, "repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "logprobs": {**_GREEDY, "logprobs": 5},
    "unconstrained": _RANDOM,
    "JSON schema": {**_RANDOM, "json_schema": _CREW, "ignore_eos": False},
}


@dataclass(frozen=True, slots=True)
class Case:
    kind: Kind
    streams: int = 1
    prompt_tokens: int = 128
    new_tokens: int = LONG
    sampling: str = ""
    arrivals_a_second: float = 0

    @property
    def is_step(self) -> bool:
        return self.kind in ("step", "context", "sampling", "structured")

    @property
    def longest(self) -> int:
        """The most tokens of any stream."""
        turns = AGENT_TURNS * (AGENT_TURN_TOKENS + self.new_tokens)
        return self.prompt_tokens + (turns if self.kind == "agents" else self.new_tokens)

    @property
    def name(self) -> str:
        streams = f"{self.streams} stream{'s' * (self.streams > 1)}"
        detail = f"{self.new_tokens} out" if self.kind == "http" else self.sampling
        parts = (
            "step" if self.is_step and self.kind != "context" else self.kind,
            streams,
            f"{self.prompt_tokens} in",
            detail,
        )
        return ", ".join(filter(None, parts))

    @property
    def options(self) -> GenerateOptions:
        return _SAMPLINGS[self.sampling]


def context_case(text: str) -> Case:
    """From TOKENS, or STREAMSxTOKENS."""
    streams, _, tokens = text.rpartition("x")
    return Case("context", int(streams or 1), int(tokens))


def all_cases(streams: Sequence[int], contexts: Sequence[Case]) -> list[Case]:
    return [
        *(Case("step", count) for count in streams),
        *contexts,
        *(Case("sampling", sampling=name) for name in ("top-p", "penalties", "logprobs")),
        Case("first-token", new_tokens=1),
        Case("first-token", prompt_tokens=2048, new_tokens=1),
        Case("throughput", streams=256, prompt_tokens=512, new_tokens=256),
        Case("agents", streams=32, prompt_tokens=8192, new_tokens=128),
        *(Case("stall", streams=8, prompt_tokens=tokens) for tokens in (16_384, 100_000)),
        Case("load", streams=200, prompt_tokens=2048, new_tokens=256, arrivals_a_second=30),
        Case("long-load", streams=100, prompt_tokens=32_000, new_tokens=256, arrivals_a_second=5),
        *(Case("structured", streams=32, sampling=name) for name in ("unconstrained", "JSON schema")),
        Case("text", streams=32),
        Case("text", streams=256, prompt_tokens=512, new_tokens=256),
        Case("http", new_tokens=1, sampling="unconstrained"),
        Case("http", new_tokens=256, sampling="unconstrained"),
        Case("http", streams=256, prompt_tokens=32, new_tokens=128, sampling="unconstrained"),
    ]
