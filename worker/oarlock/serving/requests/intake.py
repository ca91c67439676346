"""Checks a request, and makes of it a job that a replica can run without a further look."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Collection, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from oarlock.api import limits
from oarlock.core.requests import MAX_LOGIT_BIAS, MAX_TOP_LOGPROBS, Constraint, Request, Sampling
from oarlock.serving.errors import ContextExceeded, ErrorKind, InvalidArgument
from oarlock.serving.model import ServedModel
from oarlock.serving.requests.admission import CallContext, Usage
from oarlock.serving.types import CONSTRAINT_KINDS, GenerateRequest, PromptedRequest, ScoreRequest

_LONG_TEXT_CHARACTERS = 100_000

_Number = TypeVar("_Number", bound=float)


@dataclass(frozen=True, slots=True)
class Job:
    requests: list[Request]  # One for each choice. The replica gives them their ids.
    stops: list[str]
    usage: Usage
    include_stop: bool = False  # The text ends with what stopped it.
    prompt_logprobs: int | None = None

    def prompt_scoring(self) -> "Job":
        """It has the same cache salt, so the generation after it finds the prompt's pages."""
        sampling = Sampling(logprobs=self.prompt_logprobs)
        request = replace(
            self.requests[0], sampling=sampling, score=True, max_tokens=0, stop_token_ids=frozenset(), constraint=None
        )
        return Job([request], [], Usage())


class Intake:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        # Two queues, so that short prompts never wait behind long ones.
        self._short_texts = ThreadPoolExecutor(2, "tokenize")
        self._long_texts = ThreadPoolExecutor(1, "tokenize-long")

    async def generation(self, request: GenerateRequest, call: CallContext, adapter: int | None) -> Job:
        model, capacity = self._model, call.capacity
        choices = 1 if request.n is None else check_range("n", request.n, 1, limits.MAX_CHOICES)
        least = 1 if request.prompt_logprobs is None else 0
        if request.max_tokens is not None and request.max_tokens < least:
            raise InvalidArgument(f"max_tokens={request.max_tokens} must be at least {least}")
        prompt_logprobs = self._logprobs("prompt_logprobs", request.prompt_logprobs)
        check_stops("stop", request.stop)
        if request.stop and not model.encoder:
            raise InvalidArgument("stop needs a tokenizer, and this model has none; use stop_token_ids")
        check_count("stop_token_ids", request.stop_token_ids, limits.MAX_STOP_TOKEN_IDS)
        check_token_ids("stop_token_ids", request.stop_token_ids, model.vocab_size)
        sampling, cache_salt = self._sampling(request), _cache_salt(call.caller.tenant, request.cache_salt)
        constraint = _constraint(request, model)
        token_ids = await self._token_ids(request, 1 if request.max_tokens is None else request.max_tokens, capacity)
        max_tokens = capacity - len(token_ids) if request.max_tokens is None else request.max_tokens
        stop_ids = frozenset(request.stop_token_ids).union(() if request.ignore_eos else model.eos_ids)
        if check_range("min_tokens", request.min_tokens, 0, max_tokens):
            if constraint:
                raise InvalidArgument("min_tokens cannot be used with a constraint, which may leave only a stop")
            early = tuple(token for token in stop_ids if 0 <= token < model.token_limit)
            check_count("with min_tokens, logit_bias and the stop ids", [*sampling.logit_bias, *early], MAX_LOGIT_BIAS)
            sampling = replace(sampling, min_tokens=request.min_tokens, early_stop_ids=early)

        shared = replace(
            _replica_request(request, call, adapter, token_ids),
            max_tokens=max_tokens,
            stop_token_ids=stop_ids,
            cache_salt=cache_salt,
            constraint=constraint,
        )
        seeds = (_choice_seed(sampling.seed, index) for index in range(choices))
        requests = [replace(shared, sampling=replace(sampling, seed=seed)) for seed in seeds]
        default_stops = [] if constraint else model.defaults.stops  # They would cut a valid output short.
        stops = list(request.stop) or default_stops
        return Job(requests, stops, call.usage, request.include_stop_str_in_output, prompt_logprobs)

    async def scoring(self, request: ScoreRequest, call: CallContext, adapter: int | None) -> Job:
        sampling = Sampling(logprobs=self._logprobs("logprobs", request.logprobs) or 0)
        token_ids = await self._token_ids(request, 0, call.capacity)
        scored = replace(_replica_request(request, call, adapter, token_ids), sampling=sampling, score=True)
        return Job([scored], [], call.usage)

    async def tokenize(self, request: PromptedRequest) -> list[int]:
        """Callers count tokens to learn how much to cut, so it takes several contexts' worth."""
        field = "messages" if request.messages else "prompt"
        return list(request.token_ids) or await self._tokenize(field, request, 4 * self._model.context)

    def close(self) -> None:
        for threads in (self._short_texts, self._long_texts):
            threads.shutdown(wait=False)

    def _sampling(self, request: GenerateRequest) -> Sampling:
        check_count("logit_bias", request.logit_bias, MAX_LOGIT_BIAS)
        check_token_ids("logit_bias", request.logit_bias, self._model.vocab_size)
        sampling = replace(
            self._model.defaults.sampling,
            **{field: value for field in limits.SAMPLING_RANGES if (value := getattr(request, field)) is not None},
            seed=secrets.randbits(64) if request.seed is None else check_range("seed", request.seed, 0, 2**64 - 1),
            logit_bias=dict(request.logit_bias),
            logprobs=self._logprobs("logprobs", request.logprobs),
        )
        return check_sampling(sampling)

    def _logprobs(self, field: str, count: int | None) -> int | None:
        return None if count is None else check_range(field, count, 0, min(MAX_TOP_LOGPROBS, self._model.token_limit))

    async def _token_ids(self, request: PromptedRequest, new_tokens: int, capacity: int) -> list[int]:
        forms = {"prompt": request.prompt is not None, "token_ids": request.token_ids, "messages": request.messages}
        given = [field for field, value in forms.items() if value]
        if len(given) != 1:
            found = " and ".join(given) or "none, or an empty list"
            raise InvalidArgument(f"give exactly one of prompt, token_ids and messages; the request has {found}")
        [field] = given
        tokens = request.token_ids or await self._tokenize(field, request, self._model.context)
        if not tokens:
            raise InvalidArgument(f"{field} has no tokens")

        need = f"{field} has {len(tokens)} tokens" + (f" and max_tokens needs {new_tokens} more" if new_tokens else "")
        if len(tokens) + new_tokens > self._model.context:
            raise ContextExceeded(f"{need}; the context is {self._model.context}", self._model.context)
        if len(tokens) + new_tokens > capacity:
            raise ContextExceeded(f"{need}; the KV pool holds {capacity}", capacity, ErrorKind.RESOURCE_EXHAUSTED)
        token_ids = list(tokens)
        check_token_ids(field, token_ids, self._model.vocab_size)  # A tokenizer too may have ids that the model lacks.
        return token_ids

    async def _tokenize(self, field: str, request: PromptedRequest, context: int) -> list[int]:
        encoder = self._model.encoder
        if not encoder:
            raise InvalidArgument(f"{field} needs a tokenizer, and this model has none; use token_ids")
        if (prompt := request.prompt) is not None:
            characters = len(prompt)
            encode = partial(encoder.encode_prompt, prompt, context)
        else:
            check_count(field, request.messages, limits.MAX_MESSAGES)
            chat = [(message.role, "".join(message.content)) for message in request.messages]
            if not all(role for role, _ in chat):
                raise InvalidArgument("each of messages needs a role")
            characters = sum(len(role) + len(content) for role, content in chat)
            encode = partial(encoder.encode_chat, chat, context, open_reply=isinstance(request, GenerateRequest))
        check_characters(field, characters, limits.MAX_PROMPT_CHARACTERS)
        threads = self._long_texts if characters > _LONG_TEXT_CHARACTERS else self._short_texts
        return await asyncio.get_running_loop().run_in_executor(threads, encode)


def _replica_request(request: PromptedRequest, call: CallContext, adapter: int | None, token_ids: list[int]) -> Request:
    return Request(
        id=0,
        token_ids=token_ids,
        adapter=adapter,
        cache_salt=call.caller.tenant,
        client=call.caller.client,
        priority=check_range("priority", request.priority, *limits.PRIORITY_RANGE),
        due=call.due,
    )


def _constraint(request: GenerateRequest, model: ServedModel) -> Constraint | None:
    """What its text says is checked where it is compiled, beside the replica."""
    if not (given := request.constraint_kinds):
        return None
    if len(given) > 1:
        raise InvalidArgument(
            f"give at most one of {', '.join(CONSTRAINT_KINDS)}; the request has {' and '.join(given)}"
        )
    [kind] = given
    if not model.encoder:
        raise InvalidArgument(f"{kind} needs a tokenizer, and this model has none")
    if not model.drawable_eos_ids:
        raise InvalidArgument(f"{kind} needs an end-of-sequence token, and this model has none")
    if request.ignore_eos:
        raise InvalidArgument(f"ignore_eos cannot be used with {kind}, whose output ends with such a token")
    if kind == "choices" and not request.choices:
        raise InvalidArgument("choices is empty")
    text = json.dumps(list(request.choices or ()), ensure_ascii=False) if kind == "choices" else getattr(request, kind)
    check_characters(kind, len(text), limits.MAX_CONSTRAINT_CHARACTERS)
    return Constraint(kind, text)


def _cache_salt(tenant: bytes, salt: str) -> bytes:
    check_id("cache_salt", salt)
    return hashlib.blake2b(salt.encode(), key=tenant).digest() if salt else tenant


def _choice_seed(seed: int, index: int) -> int:
    """Hashed, or choice 1 of one seed would be choice 0 of the next."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()) if index else seed


def check_range(field: str, value: _Number, low: float, high: float) -> _Number:
    if not low <= value <= high:  # NaN fails too.
        raise InvalidArgument(f"{field}={value} must be from {low} to {high}")
    return value


def check_count(field: str, values: Sized, limit: int) -> None:
    if len(values) > limit:
        raise InvalidArgument(f"{field} has {len(values)} entries; the limit is {limit}")


def check_characters(field: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidArgument(f"{field} has {count} characters; the limit is {limit}")


def check_id(field: str, text: str) -> None:
    check_characters(field, len(text), limits.MAX_ID_CHARACTERS)


def check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise InvalidArgument(f"{field} has the token id {extreme}; ids run from 0 to {vocab_size - 1}")


def check_stops(field: str, stops: Collection[str]) -> None:
    check_count(field, stops, limits.MAX_STOPS)
    if not all(0 < len(stop) <= limits.MAX_STOP_CHARACTERS for stop in stops):
        raise InvalidArgument(f"each string in {field} must have from 1 to {limits.MAX_STOP_CHARACTERS} characters")


def check_sampling(sampling: Sampling) -> Sampling:
    for field, bounds in limits.SAMPLING_RANGES.items():
        check_range(field, getattr(sampling, field), *bounds)
    for token_id, bias in sampling.logit_bias.items():
        check_range(f"logit_bias[{token_id}]", bias, *limits.BIAS_RANGE)
    return sampling
