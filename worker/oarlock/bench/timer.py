"""Times cases through the client. Prompts are random, and every stream runs to its full length."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from itertools import accumulate, cycle, pairwise
from statistics import quantiles
from typing import NamedTuple

from tokenizers import Tokenizer

from oarlock.bench.cases import AGENT_TURN_TOKENS, AGENT_TURNS, LONG, SHORT, Case
from oarlock.bench.chat import compare_apis
from oarlock.bench.prompts import PROMPTS
from oarlock.client import AsyncClient

FIRST_TOKEN = "first token"

_RUNS = 2
_FIRST_TOKEN_RUNS = 5  # Each is short, and the first ones also wake the GPU up.
_SHORT_PROMPT = 128
_SECONDS_BETWEEN_NEWCOMERS = 0.1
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
        if case.kind == "agents":
            return [await self._agents(case)]
        if case.kind in ("load", "long-load"):
            return await self._load(case)
        return await self._context(case) if case.kind == "context" else [await self._step(case, "", self._prompt)]

    async def _step(self, case: Case, detail: str, prompt: Callable[[int], Prompt]) -> Reading:
        long, short = [min([await self._seconds(case, n, prompt) for _ in range(_RUNS)]) for n in (LONG, SHORT)]
        return Reading(detail, 1e3 * (long - short) / (LONG - SHORT))

    async def _context(self, case: Case) -> list[Reading]:
        """The steps take their prompts from the prefix cache, or those would vary by more than the steps take."""
        prompts: list[Prompt] = []

        def fresh(tokens: int) -> Prompt:
            prompts.append(self._prompt(tokens))
            return prompts[-1]

        alone = case.streams == 1
        first = min([await self._seconds(case, 1, fresh) for _ in range(_RUNS if alone else 1)])
        cached = cycle(prompts[-case.streams :])
        return [Reading(FIRST_TOKEN, 1e3 * first)] * alone + [await self._step(case, "step", lambda _: next(cached))]

    async def _agents(self, case: Case) -> Reading:
        """Chats that start together on one system prompt. Each turn resends all that came before it."""

        async def chat(turns: list[list[int]]) -> None:
            history = system.copy()
            for turn in turns:
                history += turn
                await self._stream(case, history.copy(), case.new_tokens, reply=history)

        system = self._prompt(case.prompt_tokens)
        chats = [[self._prompt(AGENT_TURN_TOKENS) for _ in range(AGENT_TURNS)] for _ in range(case.streams)]
        began = time.perf_counter()
        await asyncio.gather(*map(chat, chats))
        return Reading(f"{AGENT_TURNS} turns", time.perf_counter() - began, "s")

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
        """While a long prompt is computed, streams run beside it and short prompts keep arriving."""

        async def runner() -> list[list[float]]:
            streams = []
            while not long.done():
                streams.append(await self._stream(case, self._prompt(_SHORT_PROMPT), case.new_tokens))
            return streams

        async def newcomer() -> float:
            times = await self._stream(case, self._prompt(_SHORT_PROMPT), 1, _SECONDS_BETWEEN_NEWCOMERS)
            return times[1] - times[0]

        long = asyncio.create_task(self._stream(case, self._prompt(case.prompt_tokens), 1, _SECONDS_BETWEEN_NEWCOMERS))
        runners, waits = asyncio.gather(*(runner() for _ in range(case.streams))), []
        while not long.done():
            waits.append(await newcomer())
        streams, (began, answered) = [times for each in await runners for times in each], await long
        return [
            Reading("longest pause", 1e3 * max(_gaps(streams))),
            Reading(f"longest {FIRST_TOKEN} of a short prompt", 1e3 * max(waits)),
            Reading(f"{FIRST_TOKEN} of the long one", 1e3 * (answered - began)),
        ]

    async def _load(self, case: Case) -> list[Reading]:
        """Poisson arrivals, with lengths up to the case's whose logarithms are uniform."""

        def length(most: int) -> int:
            return round(math.exp(self._random.uniform(math.log(_LOAD_LEAST_TOKENS), math.log(most))))

        delays = accumulate(self._random.expovariate(case.arrivals_a_second) for _ in range(case.streams))
        calls = [(self._prompt(length(case.prompt_tokens)), length(case.new_tokens), delay) for delay in delays]
        streams = await asyncio.gather(*(self._stream(case, *call) for call in calls))
        waits = {FIRST_TOKEN: [times[1] - times[0] for times in streams], "between tokens": _gaps(streams)}
        return [
            Reading(f"{name}, {statistic}", 1e3 * quantiles(values, n=100, method="inclusive")[percent - 1])
            for name, values in waits.items()
            for statistic, percent in (("median", 50), ("90th percentile", 90), ("99th percentile", 99))
        ]

    def _prompt(self, tokens: int) -> list[int]:
        return self._random.choices(self._ids, k=tokens)

    def _prose(self, tokens: int) -> str:
        assert self._tokenizer
        words = " ".join(self._random.choices(_WORDS, k=tokens))
        return str(self._tokenizer.decode(self._tokenizer.encode(words).ids[:tokens]))

    async def _stream(
        self, case: Case, prompt: Prompt, new_tokens: int, delay: float = 0, reply: list[int] | None = None
    ) -> list[float]:
        """When the call was made, then when each message came. The tokens are appended to `reply`."""
        await asyncio.sleep(delay)
        times, received, options = [time.perf_counter()], 0, case.options.copy()
        text, token_ids = (prompt, None) if isinstance(prompt, str) else (None, prompt)
        options.update({"token_ids": token_ids, "max_tokens": new_tokens, "adapter": self._adapter})
        async for chunk in self._client.stream(text, **options):
            times.append(time.perf_counter())
            received += len(chunk.token_ids)
            if reply is not None:
                reply += chunk.token_ids
        if received != new_tokens:
            raise RuntimeError(f"a stream gave {received} of {new_tokens} tokens")
        return times


def _gaps(streams: list[list[float]]) -> list[float]:
    return [later - earlier for times in streams for earlier, later in pairwise(times[1:])]
