"""Times cases through the client. Prompts are random, and every stream runs to its full length."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from itertools import accumulate, pairwise
from statistics import median, quantiles
from typing import NamedTuple

from tokenizers import Tokenizer

from oarlock.bench.cases import LONG, SHORT, Case
from oarlock.bench.chat import compare_apis
from oarlock.bench.prompts import PROMPTS
from oarlock.client import AsyncClient

_RUNS = 2
_FIRST_TOKEN_RUNS = 4  # Each is short, and the first ones also wake the GPU up.
_LONG_PROMPT = 8192
_ARRIVALS_A_SECOND = 30
_LOAD_LEAST_TOKENS = 16
_WORDS = " ".join(PROMPTS["summary"]).split()

Prompt = list[int] | str


class Reading(NamedTuple):
    detail: str
    value: float
    unit: str = "ms"


class Timer:
    def __init__(
        self,
        client: AsyncClient,
        vocab_size: int,
        adapter: str | None,
        tokenizer: Tokenizer | None = None,
        url: str = "",
    ) -> None:
        self._url = url
        self._tokenizer = tokenizer
        self._client = client
        self._adapter = adapter
        self._ids = range(vocab_size)
        self._random = random.Random(0)

    async def measure(self, case: Case) -> list[Reading]:
        if case.kind == "throughput":
            return [await self._throughput(case, "", self._prompt)]
        if case.kind == "text":
            return await self._text(case)
        if case.kind == "http":
            values = await compare_apis(self._client, self._url, self._adapter, case, self._prose)
            return [Reading(api, value, "ms" if case.new_tokens == 1 else "tokens/s") for api, value in values.items()]
        if case.kind == "first-token":
            return [Reading("", 1e3 * min([await self._seconds(case, 1) for _ in range(_FIRST_TOKEN_RUNS)]))]
        if case.kind == "stall":
            return await self._stall(case)
        if case.kind == "load":
            return await self._load(case)
        if case.prompt_tokens > _LONG_PROMPT:  # Its own time would vary by more than the steps take.
            times = await self._stream(case, self._prompt(case.prompt_tokens), LONG)
            return [Reading("", 1e3 * median(_gaps([times])))]
        long, short = [min([await self._seconds(case, count) for _ in range(_RUNS)]) for count in (LONG, SHORT)]
        return [Reading("", 1e3 * (long - short) / (LONG - SHORT))]

    async def _throughput(self, case: Case, detail: str, prompt: Callable[[int], Prompt]) -> Reading:
        seconds = await self._seconds(case, case.new_tokens, prompt)
        return Reading(detail, case.streams * case.new_tokens / seconds, "tokens/s")

    async def _text(self, case: Case) -> list[Reading]:
        """Both ways, the server turns the output into text."""
        await self._seconds(case, SHORT, self._prose)  # Or the first reading alone would pay for warming up.
        inputs: dict[str, Callable[[int], Prompt]] = {"token ids in": self._prompt, "text in": self._prose}
        return [await self._throughput(case, f"{name}, text out", prompt) for name, prompt in inputs.items()]

    async def _seconds(self, case: Case, new_tokens: int, prompt: Callable[[int], Prompt] | None = None) -> float:
        """Until the last stream's last token."""
        prompts = [(prompt or self._prompt)(case.prompt_tokens) for _ in range(case.streams)]
        began = time.perf_counter()
        streams = await asyncio.gather(*(self._stream(case, prompt, new_tokens) for prompt in prompts))
        return max(times[-1] for times in streams) - began

    async def _stall(self, case: Case) -> list[Reading]:
        """The longest pause of running streams while a long prompt is computed."""
        prompts, long = [self._prompt(128) for _ in range(case.streams)], self._prompt(case.prompt_tokens)
        *streams, _ = await asyncio.gather(
            *(self._stream(case, prompt, case.new_tokens) for prompt in prompts), self._stream(case, long, 1, delay=0.1)
        )
        return [Reading("longest pause", 1e3 * max(_gaps(streams)))]

    async def _load(self, case: Case) -> list[Reading]:
        """Poisson arrivals, with lengths up to the case's whose logarithms are uniform."""

        def length(most: int) -> int:
            return round(math.exp(self._random.uniform(math.log(_LOAD_LEAST_TOKENS), math.log(most))))

        delays = accumulate(self._random.expovariate(_ARRIVALS_A_SECOND) for _ in range(case.streams))
        calls = [(self._prompt(length(case.prompt_tokens)), length(case.new_tokens), delay) for delay in delays]
        streams = await asyncio.gather(*(self._stream(case, *call) for call in calls))
        waits = {"first token": [times[1] - times[0] for times in streams], "between tokens": _gaps(streams)}
        return [
            Reading(f"{name}, {statistic}", 1e3 * value)
            for name, values in waits.items()
            for statistic, value in (("median", median(values)), ("99th percentile", quantiles(values, n=100)[-1]))
        ]

    def _prompt(self, tokens: int) -> list[int]:
        return self._random.choices(self._ids, k=tokens)

    def _prose(self, tokens: int) -> str:
        assert self._tokenizer
        words = " ".join(self._random.choices(_WORDS, k=tokens))
        return str(self._tokenizer.decode(self._tokenizer.encode(words).ids[:tokens]))

    async def _stream(self, case: Case, prompt: Prompt, new_tokens: int, delay: float = 0) -> list[float]:
        """When the call was made, then when each message came."""
        await asyncio.sleep(delay)
        times, received, options = [time.perf_counter()], 0, case.options.copy()
        text, token_ids = (prompt, None) if isinstance(prompt, str) else (None, prompt)
        options.update({"token_ids": token_ids, "max_tokens": new_tokens, "adapter": self._adapter})
        async for chunk in self._client.stream(text, **options):
            times.append(time.perf_counter())
            received += len(chunk.token_ids)
        if received != new_tokens:
            raise RuntimeError(f"a stream gave {received} of {new_tokens} tokens")
        return times


def _gaps(streams: list[list[float]]) -> list[float]:
    return [later - earlier for times in streams for earlier, later in pairwise(times[1:])]
