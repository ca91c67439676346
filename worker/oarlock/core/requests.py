"""A request as a replica sees it: token ids in, token ids out. The driver has already checked every value."""

from typing import Literal

from msgspec import Struct

MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIAS = 1024  # Entries; each slot on the device has room for this many.
GREEDY_BELOW = 1e-5  # Dividing float32 logits by a smaller temperature leaves no room for noise.

Finish = Literal["stop", "length", "non_finite", "refused", "failed"]
ConstraintKind = Literal["json_schema", "regex", "choices", "grammar", "anything"]


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Applied in this order: logit bias, penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 0.0
    top_k: int = 0  # 0, or the vocabulary's size and above, keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # Unsigned, 64 bits. The driver draws one for an unseeded call, so that ranks agree.
    repetition_penalty: float = 1.0  # On tokens in the prompt or the output.
    presence_penalty: float = 0.0  # On tokens in the output, as is the next.
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # How many likeliest tokens to list beside the chosen one's logprob.
    min_tokens: int = 0  # Until so many are output, none of the next is drawn.
    early_stop_ids: tuple[int, ...] = ()  # They share logit_bias's room.


class ThinkingBudget(Struct, frozen=True):
    """After so many tokens of reasoning, only the marker that closes it is allowed."""

    tokens: int
    open: list[str | int]  # Text and token ids, as is the next.
    close: list[str | int]
    begun: bool  # In the prompt.
    reopens: bool  # Otherwise reasoning can only begin the reply.


class Constraint(Struct, frozen=True):
    """What the output must match. The driver has checked only its size."""

    kind: ConstraintKind
    text: str  # For choices, a JSON list.
    parts: tuple["Constraint", ...] = ()  # A Lark grammar refers to them as @part_0 and so on.
    field: str = ""  # For errors to name, if not `kind`.
    budget: ThinkingBudget | None = None


class Request(Struct, frozen=True, tag=True):
    """Generate up to max_tokens after token_ids or, with `score`, rate each of token_ids after the first."""

    id: int
    token_ids: list[int]
    max_tokens: int = 0
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()  # End-of-sequence ids included. The one that matches is output.
    score: bool = False
    adapter: int | None = None  # Each load of an adapter has an id of its own.
    output_ids: list[int] = []  # What another replica has already output. It counts toward max_tokens.
    cache_salt: bytes = b""  # Only requests with the same one share cached pages.
    client: int = 0  # Clients take turns.
    priority: int = 0  # Lower starts sooner.
    due: float = 0.0  # On the driver's clock, so only for ordering. The driver cancels what is overdue.
    constraint: Constraint | None = None


class Output(Struct, array_like=True):
    """What one step added to one request. Logprobs are the model's own, before bias, penalties and temperature."""

    id: int
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[list[tuple[int, float]]] | None = None
    finish: Finish | None = None
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache; set in a request's first output.
    error: str = ""  # Why its constraint was "refused", or "failed" through no known fault of its own.
