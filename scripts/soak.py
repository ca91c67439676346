"""Serves MODEL under mixed, cancelled, invalid and oversized requests, then checks that no page or memory is lost.

A model with a chat template gets them through the HTTP APIs too.
Flags that are not listed here go to `oarlock serve`, such as --gpus 2 --kv-tokens 2048.
"""

import argparse
import asyncio
import io
import itertools
import random
import socket
import sys
import time
from collections import Counter, defaultdict
from contextlib import aclosing
from http import HTTPStatus

import aiohttp
import grpc
import psutil

from oarlock import AsyncClient
from oarlock.api import limits
from oarlock.api.generation_pb2 import ModelInfo
from oarlock.bench.server import launched
from oarlock.core.settings import LOOPBACK
from oarlock.weights.sources.locate import locate_small_files

Status = grpc.StatusCode
SAMPLES = 40
GROWTH_BYTES = {"host": 16 << 20, "GPU": 0}  # From the run's second quarter to its last. The first warms caches.
PATIENCE_SECONDS = 300
OVERSIZED_REST_SECONDS = 10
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
HTTP_APIS = {  # By path: the field for the input, that for the output's length, and what a whole stream ends with.
    "/v1/completions": ("prompt", "max_tokens", "[DONE]"),
    "/v1/chat/completions": ("messages", "max_tokens", "[DONE]"),
    "/v1/responses": ("input", "max_output_tokens", '"usage":{'),
    "/v1/messages": ("messages", "max_tokens", "message_stop"),
}


class User:
    """Each kind of call returns the statuses that it may end with, and the call."""

    def __init__(
        self, client: AsyncClient, http: aiohttp.ClientSession, info: ModelInfo, seed: str, outcomes: Counter
    ) -> None:
        self.client, self.http, self.info, self.outcomes = client, http, info, outcomes
        self.rng = random.Random(seed)
        self.turns = itertools.count()
        self.prefix = self.tokens(48)

    async def run(self, until: float) -> None:
        kinds = [self.generate, self.score, self.abandon, self.cancel, self.expire, self.refuse]
        kinds += [self.chat, self.http_chat, self.http_abandon, self.http_refuse] * self.info.has_chat_template
        while time.monotonic() < until:
            await self.make(self.rng.choice(kinds))

    async def run_oversized(self, until: float) -> None:
        while time.monotonic() < until:
            for kind in [self.oversized] * 4 + [self.http_oversized] * 3 * self.info.has_chat_template:
                await self.make(kind)
            await asyncio.sleep(OVERSIZED_REST_SECONDS)

    async def make(self, kind) -> None:
        (allowed, call), status, details = kind(), Status.OK, ""
        try:
            await asyncio.wait_for(call, PATIENCE_SECONDS)
        except grpc.RpcError as error:
            status, details = error.code(), error.details()
        except aiohttp.ClientResponseError as error:
            status, details = HTTPStatus(error.status), str(error)
        require(status in allowed, f"{kind.__name__} ended with {status.name} {details}")
        self.outcomes[kind.__name__, status.name] += 1

    def next_of(self, *options):
        """In turn, so that each has warmed the server up early."""
        return options[next(self.turns) % len(options)]

    def words(self) -> str:
        return "".join(self.rng.choices(WORDS, k=self.rng.randint(1, 20)))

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

        return {Status.OK}, call(self.words())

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

    def oversized(self):
        field, value = self.next_of(
            ("prompt", "a" * (limits.MAX_PROMPT_CHARACTERS + 1)),
            ("prompt", "a " * (limits.MAX_PROMPT_CHARACTERS // 8)),
            ("token_ids", [1] * (limits.MAX_PACKED_BYTES // 4)),
            ("messages", [{"role": "user", "content": ""}] * (limits.MAX_FIELDS // 2 + 1)),
        )
        return {Status.INVALID_ARGUMENT}, self.client.generate(**{field: value})

    def http_request(self, stream: bool) -> tuple[str, dict]:
        path, (field, length, _) = self.rng.choice(list(HTTP_APIS.items()))
        given = [{"role": "user", "content": self.words()}] if field == "messages" else self.words()
        return path, {"model": self.info.name, field: given, length: self.rng.randint(16, 40), "stream": stream}

    async def post(self, path: str, **options) -> str:
        async with self.http.post(path, headers={"content-type": "application/json"}, **options) as reply:
            return await reply.text()

    def http_chat(self):
        async def call(path: str, body: dict) -> None:
            text, ending = await self.post(path, json=body), HTTP_APIS[path][2] if body["stream"] else '"usage"'
            require(ending in text and '"error":{' not in text, f"{path} gave {text[-300:]}")

        return {Status.OK}, call(*self.http_request(stream=self.rng.random() < 0.5))

    def http_abandon(self):
        async def call(path: str, body: dict) -> None:
            async with self.http.post(path, json=body) as reply:
                await reply.content.readline()
                reply.close()

        return {Status.OK}, call(*self.http_request(stream=True))

    def http_refuse(self):
        path, body = self.http_request(stream=False)
        options, status = self.rng.choice(
            [
                ({"json": body | {"temperature": -1}}, HTTPStatus.BAD_REQUEST),
                ({"json": body | {"model": f"absent-{self.rng.random()}"}}, HTTPStatus.NOT_FOUND),
                ({"data": b'{"messages": ['}, HTTPStatus.BAD_REQUEST),
            ]
        )
        return {status}, self.post(path, **options)

    def http_oversized(self):
        too_long = b'{"prompt": "%b"}' % (b"a" * (limits.MAX_PROMPT_CHARACTERS + 1))
        too_many = b'{"prompt": [%b[]]}' % (b"[]," * (limits.MAX_MESSAGE_BYTES // 4))
        body = self.next_of(too_long, too_many, bytes(limits.MAX_MESSAGE_BYTES + 1))
        status = HTTPStatus.BAD_REQUEST if body is too_long else HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        return {status}, self.post("/v1/completions", data=io.BytesIO(body))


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
    """Returns what grew. Each quarter counts at its least, when no oversized call is open."""
    grown, quarter = [], SAMPLES // 4
    for (name, kind), samples in memory.items():
        quarters = [min(samples[start : start + quarter]) for start in range(0, SAMPLES, quarter)]
        print(f"{name}, {kind} memory: {', '.join(f'{size / 2**20:.1f}' for size in quarters)} MiB by quarter")
        if quarters[3] - quarters[1] > GROWTH_BYTES[kind]:
            grown.append(f"the {kind} memory of {name} grew")
    return grown


async def soak(address: str, driver: int, http_url: str, args: argparse.Namespace) -> None:
    seconds, outcomes = 60 * args.minutes, Counter()
    async with AsyncClient(address) as client:
        info = await client.model_info()

        async def use(seed: str, run) -> None:
            async with AsyncClient(address) as own, aiohttp.ClientSession(http_url, raise_for_status=True) as http:
                await run(User(own, http, info, seed, outcomes), time.monotonic() + seconds)

        runs = [*[User.run] * args.clients, User.run_oversized]
        users = (use(f"{args.seed} {number}", run) for number, run in enumerate(runs))
        memory, *_ = await asyncio.gather(watch_memory(client, driver, seconds), *users)
        async with asyncio.timeout(PATIENCE_SECONDS):
            while any(each.used_pages or each.open_requests for each in (await client.status()).replicas):
                await asyncio.sleep(0.1)
        require(not any(each.restarts for each in (await client.status()).replicas), "a replica was restarted")

    for (kind, status), count in sorted(outcomes.items()):
        print(f"{kind:<16}{status:<26}{count}")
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
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    if (locate_small_files(args.model) / "tokenizer.json").exists():
        flags.append(f"--openai-port={port}")
    with launched([args.model, *flags]) as (address, driver):
        asyncio.run(soak(address, driver, f"http://{LOOPBACK}:{port}", args))


if __name__ == "__main__":
    main()
