"""How many tokens a second one driver relays, as text, from stand-in replicas to gRPC clients in other processes.

Run it from the checkout's root: .venv/bin/python -m scripts.bench_driver
"""

import argparse
import asyncio
import itertools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import uvloop

from oarlock import AsyncClient
from oarlock.launch.server import tune_collector
from tests.driver.stand_in import StandIn, driver_before
from tests.driver.toy import WORDS, ids, toy_model

CONTEXT = 10**7
WARM_UP_SECONDS = 3


def run_replica(addresses: tuple, step_seconds: float) -> None:
    StandIn(addresses, lambda request: itertools.cycle(ids(*WORDS)), CONTEXT, step_seconds).run()


async def count_tokens(address: str, streams: int, seconds: float) -> tuple[int, int, float]:
    """Tokens and messages received in `seconds`, and the longest that a stream waited for a message."""
    tokens = messages = 0
    longest = 0.0

    async def read() -> None:
        nonlocal tokens, messages, longest
        latest = time.monotonic()
        async for chunk in client.stream("Hello world"):
            now = time.monotonic()
            tokens, messages = tokens + len(chunk.token_ids), messages + 1
            longest, latest = max(longest, now - latest), now

    async with AsyncClient(address) as client:
        readers = asyncio.gather(*(read() for _ in range(streams)))
        await asyncio.sleep(WARM_UP_SECONDS)
        tokens, messages, longest = 0, 0, 0.0
        await asyncio.wait([readers], timeout=seconds)
        if readers.done():
            raise RuntimeError(f"a stream ended early: {readers.exception()}")
        counts = tokens, messages, longest
        readers.cancel()
        await asyncio.gather(readers, return_exceptions=True)
    return counts


def run_client(address: str, streams: int, seconds: float) -> tuple[int, int, float]:
    return uvloop.run(count_tokens(address, streams, seconds))


async def measure(args: argparse.Namespace, folder: Path) -> None:
    spawn = multiprocessing.get_context("spawn")

    async def start(addresses: tuple) -> None:
        spawn.Process(target=run_replica, args=(addresses, args.step_ms / 1000), daemon=True).start()

    async with driver_before(toy_model(folder, context=CONTEXT, replicas=args.replicas), start) as driver:
        tune_collector()
        with ProcessPoolExecutor(1, spawn) as process:
            counting = asyncio.wrap_future(process.submit(run_client, driver.address, args.streams, args.seconds))
            while driver.service.open_calls < args.streams and not counting.done():
                await asyncio.sleep(0.05)
            await asyncio.sleep(WARM_UP_SECONDS)
            began = time.process_time()
            await asyncio.sleep(args.seconds / 2)
            load = (time.process_time() - began) / (args.seconds / 2)
            tokens, messages, longest = await counting
    rate = tokens / args.seconds
    print(f"{rate:,.0f} tokens a second over {args.streams} streams, {tokens / messages:.0f} tokens a message")
    print(f"longest wait for a message: {longest:.2f} s")
    print(f"the driver used {load:.2f} of a core: {load / rate * 1e6:.1f} microseconds a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--step-ms", type=float, default=12, help="a stand-in's rest between steps of one token")
    parser.add_argument("--seconds", type=float, default=10)
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    main()
