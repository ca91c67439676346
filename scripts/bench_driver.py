"""How many tokens a second one driver relays, as text, from stand-in replicas to clients in other processes.

Run it from the checkout's root: .venv/bin/python -m scripts.bench_driver
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import tempfile
import time
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import uvloop
from aiohttp import ClientSession, ClientTimeout, TCPConnector

from oarlock import AsyncClient
from oarlock.core.tasks import race
from oarlock.launch.server import tune_collector
from tests.serving.stand_in import StandIn, driver_before
from tests.serving.toy import WORDS, ids, toy_model

CONTEXT = 10**7
WARM_UP_SECONDS = 3
CHAT = [{"role": "user", "content": "Hello world"}]


def run_replica(addresses: tuple, step_seconds: float) -> None:
    StandIn(addresses, lambda request: itertools.cycle(ids(*WORDS)), CONTEXT, step_seconds).run()


async def over_grpc(client: AsyncClient) -> AsyncIterator[int]:
    """Each message's count of tokens, as is the next."""
    async for chunk in client.stream(messages=CHAT):
        yield len(chunk.token_ids)


async def over_http(session: ClientSession) -> AsyncIterator[int]:
    body = {"messages": CHAT, "stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    async with session.post("/v1/chat/completions", json=body) as reply:
        total = 0
        async for line in reply.content:
            if line.startswith(b"data: "):
                before, total = total, json.loads(line.removeprefix(b"data: "))["usage"]["completion_tokens"]
                yield total - before


async def read_streams(address: str, streams: int, seconds: float) -> None:
    driver, begun = psutil.Process().parent(), asyncio.Barrier(streams + 1)
    tokens = messages = 0
    longest = 0.0

    async def read() -> None:
        nonlocal tokens, messages, longest
        stream = over_http(client) if http else over_grpc(client)
        await anext(stream)
        await begun.wait()
        latest = time.monotonic()
        async for count in stream:
            now = time.monotonic()
            tokens, messages = tokens + count, messages + 1
            longest, latest = max(longest, now - latest), now

    async def report() -> None:
        nonlocal tokens, messages, longest
        await begun.wait()
        await asyncio.sleep(WARM_UP_SECONDS)  # For what was made meanwhile to be read.
        tokens, messages, longest = 0, 0, 0.0
        began, cpu_before = time.monotonic(), sum(driver.cpu_times()[:2])
        await asyncio.sleep(seconds)
        elapsed, cpu = time.monotonic() - began, sum(driver.cpu_times()[:2]) - cpu_before
        print(f"{tokens / elapsed:,.0f} tokens a second over {streams} streams, {tokens / messages:.0f} a message")
        print(f"longest wait for a message: {longest:.2f} s")
        print(f"the driver used {cpu / elapsed:.2f} of a core: {cpu / tokens * 1e6:.1f} microseconds a token")

    if http := address.startswith("http://"):
        client = ClientSession(address, connector=TCPConnector(limit=0), timeout=ClientTimeout())
    else:
        client = AsyncClient(address)
    async with client:
        await race(report(), *(read() for _ in range(streams)))


def run_client(address: str, streams: int, seconds: float) -> None:
    uvloop.run(read_streams(address, streams, seconds))


async def measure(args: argparse.Namespace, folder: Path) -> None:
    spawn = multiprocessing.get_context("spawn")

    async def start(addresses: tuple) -> None:
        spawn.Process(target=run_replica, args=(addresses, args.step_ms / 1000), daemon=True).start()

    model = toy_model(folder, context=CONTEXT, replicas=args.replicas, openai_port=0)
    async with driver_before(model, start) as driver:
        address = driver.http_url if args.http else driver.address
        tune_collector()
        with ProcessPoolExecutor(1, spawn) as process:
            await asyncio.wrap_future(process.submit(run_client, address, args.streams, args.seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--http", action="store_true", help="stream Chat Completions, and not gRPC")
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--step-ms", type=float, default=12, help="a stand-in's rest between steps of one token")
    parser.add_argument("--seconds", type=float, default=15)
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
