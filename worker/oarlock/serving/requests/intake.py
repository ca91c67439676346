"""A call's message to a job that a replica can run without a further look."""

import asyncio
import hashlib
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from grpc import StatusCode
from msgspec.structs import replace

from oarlock.api import generation_pb2 as pb
from oarlock.api import limits
from oarlock.core.requests import MAX_LOGIT_BIAS, MAX_TOP_LOGPROBS, Request, Sampling
from oarlock.serving.errors import CallError, InvalidArgument
from oarlock.serving.model import ServedModel
from oarlock.serving.requests.checks import (
    check_characters,
    check_count,
    check_id,
    check_range,
    check_sampling,
    check_stops,
    check_token_ids,
)
from oarlock.serving.requests.constraints import read_constraint
from oarlock.serving.requests.visit import CallContext, Usage

_LONG_TEXT_CHARACTERS = 100_000
_Prompted = pb.GenerateRequest | pb.ScoreRequest


@dataclass(frozen=True, slots=True)
class Job:
    requests: list[Request]  # One for each choice. The replica gives them their ids.
    stops: list[str]
    usage: Usage


class Intake:
    def __init__(self, model: ServedModel) -> None:
        self._model = model
        # Two queues, so that short prompts never wait behind long ones.
        self._short_texts = ThreadPoolExecutor(2, "tokenize")
        self._long_texts = ThreadPoolExecutor(1, "tokenize-long")

    async def generation(self, message: pb.GenerateRequest, visit: CallContext) -> Job:
        model, capacity = self._model, visit.capacity
        choices = check_range("n", message.n, 1, limits.MAX_CHOICES) if message.HasField("n") else 1
        if message.HasField("max_tokens") and message.max_tokens < 1:
            raise InvalidArgument(f"max_tokens={message.max_tokens} must be at least 1")
        check_stops("stop", message.stop)
        if message.stop and not model.encoder:
            raise InvalidArgument("stop needs a tokenizer, and this model has none; use stop_token_ids")
        check_count("stop_token_ids", message.stop_token_ids, limits.MAX_STOP_TOKEN_IDS)
        check_token_ids("stop_token_ids", message.stop_token_ids, model.vocab_size)
        sampling, cache_salt = self._sampling(message), _cache_salt(visit.caller.tenant, message.cache_salt)
        constraint = read_constraint(message, model)
        token_ids = await self._token_ids(message, message.max_tokens or 1, capacity)

        request = replace(
            _request(message, visit, token_ids),
            max_tokens=message.max_tokens or capacity - len(token_ids),
            stop_token_ids=frozenset(message.stop_token_ids).union(() if message.ignore_eos else model.eos_ids),
            cache_salt=cache_salt,
            constraint=constraint,
        )
        seeds = (_choice_seed(sampling.seed, index) for index in range(choices))
        requests = [replace(request, sampling=replace(sampling, seed=seed)) for seed in seeds]
        default_stops = [] if constraint else model.defaults.stops  # They would cut a valid output short.
        return Job(requests, message.stop[:] or default_stops, visit.usage)

    async def scoring(self, message: pb.ScoreRequest, visit: CallContext) -> Job:
        sampling = Sampling(logprobs=self._logprobs(message) or 0)
        token_ids = await self._token_ids(message, 0, visit.capacity)
        return Job([replace(_request(message, visit, token_ids), sampling=sampling, score=True)], [], visit.usage)

    def close(self) -> None:
        for threads in (self._short_texts, self._long_texts):
            threads.shutdown(wait=False)

    def _sampling(self, message: pb.GenerateRequest) -> Sampling:
        check_count("logit_bias", message.logit_bias, MAX_LOGIT_BIAS)
        check_token_ids("logit_bias", message.logit_bias, self._model.vocab_size)
        sampling = replace(
            self._model.defaults.sampling,
            **{field: getattr(message, field) for field in limits.SAMPLING_RANGES if message.HasField(field)},
            seed=message.seed if message.HasField("seed") else secrets.randbits(64),
            logit_bias=dict(message.logit_bias),
            logprobs=self._logprobs(message),
        )
        return check_sampling(sampling)

    def _logprobs(self, message: _Prompted) -> int | None:
        if not message.HasField("logprobs"):
            return None
        return check_range("logprobs", message.logprobs, 0, min(MAX_TOP_LOGPROBS, self._model.token_limit))

    async def _token_ids(self, message: _Prompted, new_tokens: int, capacity: int) -> list[int]:
        forms = {"prompt": message.HasField("prompt"), "token_ids": message.token_ids, "messages": message.messages}
        given = [field for field, value in forms.items() if value]
        if len(given) != 1:
            found = " and ".join(given) or "none, or an empty list"
            raise InvalidArgument(f"give exactly one of prompt, token_ids and messages; the request has {found}")
        [field] = given
        tokens = message.token_ids or await self._tokenize(field, message)
        if not tokens:
            raise InvalidArgument(f"{field} has no tokens")

        need = f"{field} has {len(tokens)} tokens" + (f" and max_tokens needs {new_tokens} more" if new_tokens else "")
        if len(tokens) + new_tokens > self._model.context:
            raise InvalidArgument(f"{need}; the context is {self._model.context}")
        if len(tokens) + new_tokens > capacity:
            raise CallError(StatusCode.RESOURCE_EXHAUSTED, f"{need}; the KV pool holds {capacity}")
        token_ids = tokens[:]
        check_token_ids(field, token_ids, self._model.vocab_size)  # A tokenizer too may have ids that the model lacks.
        return token_ids

    async def _tokenize(self, field: str, message: _Prompted) -> list[int]:
        encoder, context = self._model.encoder, self._model.context
        if not encoder:
            raise InvalidArgument(f"{field} needs a tokenizer, and this model has none; use token_ids")
        if field == "prompt":
            characters = len(prompt := message.prompt)
            encode = partial(encoder.encode_prompt, prompt, context)
        else:
            check_count(field, message.messages, limits.MAX_MESSAGES)
            chat = [(turn.role, turn.content) for turn in message.messages]
            if not all(role for role, _ in chat):
                raise InvalidArgument("each of messages needs a role")
            characters = sum(len(role) + len(content) for role, content in chat)
            encode = partial(encoder.encode_chat, chat, context, open_reply=isinstance(message, pb.GenerateRequest))
        check_characters(field, characters, limits.MAX_PROMPT_CHARACTERS)
        threads = self._long_texts if characters > _LONG_TEXT_CHARACTERS else self._short_texts
        return await asyncio.get_running_loop().run_in_executor(threads, encode)


def _request(message: _Prompted, visit: CallContext, token_ids: list[int]) -> Request:
    return Request(
        id=0,
        token_ids=token_ids,
        adapter=visit.adapter,
        cache_salt=visit.caller.tenant,
        client=visit.caller.client,
        priority=check_range("priority", message.priority, *limits.PRIORITY_RANGE),
        due=visit.due,
    )


def _cache_salt(tenant: bytes, salt: str) -> bytes:
    check_id("cache_salt", salt)
    return hashlib.blake2b(salt.encode(), key=tenant).digest() if salt else tenant


def _choice_seed(seed: int, index: int) -> int:
    """Hashed, or choice 1 of one seed would be choice 0 of the next."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()) if index else seed
