"""Serves MODEL under mixed, cancelled and invalid requests, then checks that every page is free and memory is flat.

Flags that are not listed here go to `oarlock serve`, such as --gpus 2 --kv-tokens 2048.
"""

import argparse
import asyncio
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import aclosing

import grpc
import psutil

from oarlock import AsyncClient
from oarlock.api.generation_pb2 import ModelInfo
from oarlock.bench.server import launched

Status = grpc.StatusCode
SAMPLES = 40
GROWTH_BYTES = {"host": 16 << 20, "GPU": 0}  # From the run's second quarter to its last. The first warms caches.
PATIENCE_SECONDS = 300
WORDS = ("the", " boat", " naïve", " 船", " 🚣", "\n", "{{ x }}", "%s", " 42", "<|im_end|>")
SAMPLING = {
    "temperature": (0, 0.7, 2),
    "top_k": (1, 40),
    "top_p": (0.1, 0.9),
    "min_p": (0.05,),
    "repetition_penalty": (1.2,),
    "presence_penalty": (1,),
    "logit_bias": ({1: 5.0},),
    "logprobs": (0, 20),
    "priority": (-5, 5),
}


class User:
    """Each kind of call returns the statuses that it may end with, and the call."""

    def __init__(self, client: AsyncClient, info: ModelInfo, seed: str, outcomes: Counter) -> None:
        self.client, self.info, self.outcomes = client, info, outcomes
        self.rng = random.Random(seed)
        self.prefix = self.tokens(48)

    async def run(self, until: float) -> None:
        kinds = [self.generate, self.score, self.abandon, self.cancel, self.expire, self.refuse]
        kinds += [self.chat] * self.info.has_chat_template
        while time.monotonic() < until:
            kind, status, details = self.rng.choice(kinds), Status.OK, ""
            allowed, call = kind()
            try:
                await asyncio.wait_for(call, PATIENCE_SECONDS)
            except grpc.RpcError as error:
                status, details = error.code(), error.details()
            require(status in allowed, f"{kind.__name__} ended with {status.name} {details}")
            self.outcomes[kind.__name__, status.name] += 1

    def tokens(self, count: int) -> list[int]:
        return self.rng.choices(range(self.info.vocab_size), k=count)

    def request(self) -> dict:
        rng = self.rng
        sampling = {name: rng.choice(values) for name, values in SAMPLING.items() if rng.random() < 0.3}
        prompt = self.prefix[: rng.randrange(49)] + self.tokens(rng.randint(1, 20)) * rng.randint(1, 5)
        sizes = {"max_tokens": rng.randint(1, 60), "n": rng.choice([1, 1, 1, 3])}
        adapter, salt = rng.choice([None, *self.info.adapters]), rng.choice([None, None, str(rng.random())])
        return sampling | sizes | {"token_ids": prompt, "ignore_eos": True, "adapter": adapter, "cache_salt": salt}

    def generate(self):
        async def call(request: dict) -> None:
            lengths = [len(choice.token_ids) for choice in (await self.client.generate(**request)).choices]
            require(lengths == [request["max_tokens"]] * request["n"], f"{request} gave lengths of {lengths}")

        return {Status.OK}, call(self.request())

    def chat(self):
        async def call(content: str) -> None:
            chunks = self.client.stream(messages=[{"role": "user", "content": content}], max_tokens=30, stop=["e "])
            text = "".join([chunk.text async for chunk in chunks])
            require("e " not in text, f"{text!r} runs past its stop string")

        return {Status.OK}, call("".join(self.rng.choices(WORDS, k=self.rng.randint(1, 20))))

    def score(self):
        async def call(tokens: list[int]) -> None:
            logprobs = (await self.client.score(token_ids=tokens)).logprobs
            require(len(logprobs) == len(tokens) - 1 and max(logprobs) <= 0, f"{tokens} scored {logprobs}")

        return {Status.OK}, call(self.tokens(self.rng.randint(2, 100)))

    def abandon(self):
        async def call() -> None:
            async with aclosing(self.client.stream(**self.request())) as chunks:
                await anext(chunks)

        return {Status.OK}, call()

    def cancel(self):
        async def call() -> None:
            task = asyncio.create_task(self.client.generate(**self.request()))
            await asyncio.wait([task], timeout=self.moment())
            if not task.cancel():
                task.result()

        return {Status.OK}, call()

    def expire(self):
        return {Status.OK, Status.DEADLINE_EXCEEDED}, self.client.generate(**self.request(), timeout=self.moment())

    def moment(self) -> float:
        """From before a call arrives until after it has ended."""
        return 10 ** self.rng.uniform(-4, 0)

    def refuse(self):
        fault, status = self.rng.choice(
            [
                ({"token_ids": [self.info.vocab_size]}, Status.INVALID_ARGUMENT),
                ({"token_ids": []}, Status.INVALID_ARGUMENT),
                ({"temperature": float("nan")}, Status.INVALID_ARGUMENT),
                ({"top_p": 2}, Status.INVALID_ARGUMENT),
                ({"n": 1000}, Status.INVALID_ARGUMENT),
                ({"max_tokens": 10**8}, Status.INVALID_ARGUMENT),
                ({"adapter": f"absent-{self.rng.random()}"}, Status.NOT_FOUND),
            ]
        )
        return {status}, self.client.generate(**self.request() | fault)


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise RuntimeError(complaint)


async def watch_memory(client: AsyncClient, driver: int, seconds: float) -> dict[tuple[str, str], list[int]]:
    """By process and kind of memory."""
    samples = defaultdict(list)
    for _ in range(SAMPLES):
        await asyncio.sleep(seconds / SAMPLES)
        samples["the driver", "host"].append(psutil.Process(driver).memory_info().rss)
        for index, replica in enumerate((await client.status()).replicas):
            require(not replica.restarts, f"replica {index} was restarted: {replica.last_failure}")
            for rank in replica.ranks:
                name = f"replica {index} rank {rank.rank}"
                samples[name, "host"].append(psutil.Process(rank.pid).memory_info().rss)
                if rank.device != "cpu":
                    samples[name, "GPU"].append(rank.used_bytes)
    return samples


def report_memory(memory: dict[tuple[str, str], list[int]]) -> list[str]:
    """Returns what grew."""
    grown, quarter = [], SAMPLES // 4
    for (name, kind), samples in memory.items():
        quarters = [statistics.median(samples[start : start + quarter]) for start in range(0, SAMPLES, quarter)]
        print(f"{name}, {kind} memory: {', '.join(f'{size / 2**20:.1f}' for size in quarters)} MiB by quarter")
        if quarters[3] - quarters[1] > GROWTH_BYTES[kind]:
            grown.append(f"the {kind} memory of {name} grew")
    return grown


async def soak(address: str, driver: int, args: argparse.Namespace) -> None:
    seconds, outcomes = 60 * args.minutes, Counter()
    async with AsyncClient(address) as client:
        info = await client.model_info()

        async def use(seed: str) -> None:
            async with AsyncClient(address) as own:
                await User(own, info, seed, outcomes).run(time.monotonic() + seconds)

        users = (use(f"{args.seed} {each}") for each in range(args.clients))
        memory, *_ = await asyncio.gather(watch_memory(client, driver, seconds), *users)
        async with asyncio.timeout(PATIENCE_SECONDS):
            while any(each.used_pages or each.open_requests for each in (await client.status()).replicas):
                await asyncio.sleep(0.1)
        require(not any(each.restarts for each in (await client.status()).replicas), "a replica was restarted")

    for (kind, status), count in sorted(outcomes.items()):
        print(f"{kind:<10}{status:<20}{count}")
    if grown := report_memory(memory):
        sys.exit("; ".join(grown))
    print(f"{outcomes.total()} calls, no wrong status, every page free, memory flat")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    with launched([args.model, *flags]) as (address, driver):
        asyncio.run(soak(address, driver, args))


if __name__ == "__main__":
    main()
