"""Checks a request, and makes of it a job that a replica can run without a further look."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from oarlock.api import limits
from oarlock.core.requests import MAX_LOGIT_BIAS, MAX_TOP_LOGPROBS, Request, Sampling
from oarlock.serving.errors import ContextExceeded, ErrorKind, InvalidArgument
from oarlock.serving.model import ServedModel
from oarlock.serving.requests.admission import CallContext, Usage
from oarlock.serving.requests.checks import (
    check_count,
    check_id,
    check_range,
    check_sampling,
    check_stops,
    check_token_ids,
)
from oarlock.serving.requests.prompts import Prompt, Prompts
from oarlock.serving.text.reader import ReplyReader
from oarlock.serving.types import GenerateRequest, PromptedRequest, ScoreRequest

_SUPPRESSING_BIAS = -1e9  # Finite, so that a constraint that allows only such a token still draws it.


@dataclass(frozen=True, slots=True)
class Job:
    requests: list[Request]  # One for each choice. The replica gives them their ids.
    usage: Usage
    new_reader: Callable[[], ReplyReader] | None = None  # Without one, replies have no text.
    prompt_logprobs: int | None = None

    def prompt_scoring(self) -> "Job":
        """It has the same cache salt, so the generation after it finds the prompt's pages."""
        sampling = Sampling(logprobs=self.prompt_logprobs)
        request = replace(
            self.requests[0], sampling=sampling, score=True, max_tokens=0, stop_token_ids=frozenset(), constraint=None
        )
        return Job([request], Usage())


class Intake:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._prompts = Prompts(model)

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
        prompt = await self._prompt(request, 1 if request.max_tokens is None else request.max_tokens, call)
        token_ids, constraint = prompt.token_ids, prompt.constraint
        has_grammar = constraint and constraint.kind != "anything"
        max_tokens = capacity - len(token_ids) if request.max_tokens is None else request.max_tokens
        stop_ids = frozenset(request.stop_token_ids).union(() if request.ignore_eos else model.eos_ids | prompt.end_ids)
        if check_range("min_tokens", request.min_tokens, 0, max_tokens):
            if has_grammar:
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
        default_stops = [] if has_grammar else model.defaults.stops  # They would cut a valid output short.
        stops = list(request.stop) or default_stops
        encoder = model.encoder
        new_reader = partial(ReplyReader, encoder, prompt.format, request, token_ids, stops) if encoder else None
        return Job(requests, call.usage, new_reader, prompt_logprobs)

    async def scoring(self, request: ScoreRequest, call: CallContext, adapter: int | None) -> Job:
        sampling = Sampling(logprobs=self._logprobs("logprobs", request.logprobs) or 0)
        token_ids = (await self._prompt(request, 0, call)).token_ids
        scored = replace(_replica_request(request, call, adapter, token_ids), sampling=sampling, score=True)
        return Job([scored], call.usage)

    async def tokenize(self, request: PromptedRequest, call: CallContext) -> list[int]:
        """Callers count tokens to learn how much to cut, so it takes several contexts' worth."""
        return (await self._prompts.prepare(request, call.caller.client, 4 * self._model.context)).token_ids

    def close(self) -> None:
        self._prompts.close()

    def _sampling(self, request: GenerateRequest) -> Sampling:
        suppressed = dict.fromkeys(self._model.defaults.suppressed_ids, _SUPPRESSING_BIAS)
        check_count("logit_bias", request.logit_bias, MAX_LOGIT_BIAS - len(suppressed))
        check_token_ids("logit_bias", request.logit_bias, self._model.vocab_size)
        sampling = replace(
            self._model.defaults.sampling,
            **{field: value for field in limits.SAMPLING_RANGES if (value := getattr(request, field)) is not None},
            seed=secrets.randbits(64) if request.seed is None else check_range("seed", request.seed, 0, 2**64 - 1),
            logit_bias=dict(request.logit_bias),
            logprobs=self._logprobs("logprobs", request.logprobs),
        )
        return replace(check_sampling(sampling), logit_bias=sampling.logit_bias | suppressed)

    def _logprobs(self, field: str, count: int | None) -> int | None:
        return None if count is None else check_range(field, count, 0, min(MAX_TOP_LOGPROBS, self._model.token_limit))

    async def _prompt(self, request: PromptedRequest, new_tokens: int, call: CallContext) -> Prompt:
        field = request.input_field
        if request.token_ids:  # Before they are copied.
            self._check_room(field, len(request.token_ids), new_tokens, call.capacity)
        prompt = await self._prompts.prepare(request, call.caller.client, self._model.context)
        if not prompt.token_ids:
            raise InvalidArgument(f"{field} has no tokens")
        self._check_room(field, len(prompt.token_ids), new_tokens, call.capacity)
        # A tokenizer too may have ids that the model lacks.
        check_token_ids(field, prompt.token_ids, self._model.vocab_size)
        return prompt

    def _check_room(self, field: str, tokens: int, new_tokens: int, capacity: int) -> None:
        need = f"{field} has {tokens} tokens" + (f" and max_tokens needs {new_tokens} more" if new_tokens else "")
        if tokens + new_tokens > self._model.context:
            raise ContextExceeded(f"{need}; the context is {self._model.context}", self._model.context)
        if tokens + new_tokens > capacity:
            raise ContextExceeded(f"{need}; the KV pool holds {capacity}", capacity, ErrorKind.RESOURCE_EXHAUSTED)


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


def _cache_salt(tenant: bytes, salt: str) -> bytes:
    check_id("cache_salt", salt)
    return hashlib.blake2b(salt.encode(), key=tenant).digest() if salt else tenant


def _choice_seed(seed: int, index: int) -> int:
    """Hashed, or choice 1 of one seed would be choice 0 of the next."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()) if index else seed
