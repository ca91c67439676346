"""What is timed, and how. Prompts are random token ids, and end-of-sequence is ignored."""

import asyncio
import random
import time
from dataclasses import dataclass
from typing import Literal

from oarlock.client import AsyncClient

SHORT, LONG = 16, 144  # New tokens of the two runs whose difference gives a step's time.
_RUNS = 2


@dataclass(frozen=True, slots=True)
class Case:
    kind: Literal["step", "first token", "throughput"]
    streams: int = 1
    prompt_tokens: int = 128
    new_tokens: int = LONG
    sampled: bool = False

    @property
    def name(self) -> str:
        streams = f"{self.streams} stream{'s' * (self.streams > 1)}"
        return f"{self.kind}, {streams}, {self.prompt_tokens} in" + (", top-p" if self.sampled else "")

    @property
    def unit(self) -> str:
        return "tokens/s" if self.kind == "throughput" else "ms"


def table_cases(streams: list[int]) -> list[Case]:
    return [
        *(Case("step", count) for count in streams),
        Case("step", sampled=True),
        Case("step", prompt_tokens=8192),
        Case("first token", new_tokens=1),
        Case("first token", prompt_tokens=2048, new_tokens=1),
        Case("throughput", streams=256, prompt_tokens=512, new_tokens=256),
    ]


class Timer:
    def __init__(self, client: AsyncClient, vocab_size: int) -> None:
        self._client = client
        self._ids = range(vocab_size)
        self._random = random.Random(0)

    async def measure(self, case: Case) -> float:
        if case.kind == "throughput":
            return case.streams * case.new_tokens / await self._seconds(case, case.new_tokens)
        if case.kind == "first token":
            return 1e3 * await self._best_seconds(case, case.new_tokens)
        return 1e3 * (await self._best_seconds(case, LONG) - await self._best_seconds(case, SHORT)) / (LONG - SHORT)

    async def _best_seconds(self, case: Case, new_tokens: int) -> float:
        return min([await self._seconds(case, new_tokens) for _ in range(_RUNS)])

    async def _seconds(self, case: Case, new_tokens: int) -> float:
        async def stream(prompt: list[int]) -> None:
            received = 0
            async for chunk in self._client.stream(
                token_ids=prompt,
                max_tokens=new_tokens,
                ignore_eos=True,
                temperature=0.7 if case.sampled else 0,
                top_p=0.9 if case.sampled else 1,
                top_k=0,
            ):
                received += len(chunk.token_ids)
            if received != new_tokens:
                raise RuntimeError(f"a stream gave {received} of {new_tokens} tokens")

        prompts = [self._random.choices(self._ids, k=case.prompt_tokens) for _ in range(case.streams)]
        began = time.perf_counter()
        await asyncio.gather(*map(stream, prompts))
        return time.perf_counter() - began
