"""Serves MODEL on this host, breaks its ranks under load, checks every stream and reports the pauses.

Flags that are not listed here go to `oarlock serve`, such as --gpus 2 --replicas 2 --lora NAME=PATH.
"""

import argparse
import asyncio
import itertools
import os
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import psutil

from oarlock import AsyncClient
from oarlock.api.generation_pb2 import ReplicaStatus
from oarlock.bench.server import launched
from oarlock.core.tasks import race

KINDS = ("kill", "exception", "stop", "hang")  # A stop freezes the process, and a hang only its steps.
PATIENCE_SECONDS = 600
POLL_SECONDS = 0.05


class Load:
    """Streams whose tokens are scored again afterwards: a lost, repeated or changed one would shift the logprobs."""

    def __init__(self, client: AsyncClient, rest_seconds: float) -> None:
        self.client, self.rest_seconds = client, rest_seconds
        self.checked = 0
        self.longest_pause = 0.0
        self.running = True

    async def run(self, rng: random.Random) -> None:
        info = await self.client.model_info()
        tolerance = 0.01 if info.device_name == "CPU" else 0.5
        while self.running:
            prompt = rng.choices(range(info.vocab_size), k=rng.randint(2, 100))
            length, adapter = rng.randint(20, 100), rng.choice([None, *info.adapters])
            options = {"adapter": adapter, "timeout": PATIENCE_SECONDS}
            tokens, logprobs, latest = [], [], time.monotonic()
            async for chunk in self.client.stream(
                token_ids=prompt, max_tokens=length, ignore_eos=True, temperature=1, logprobs=0, **options
            ):
                tokens += chunk.token_ids
                logprobs += chunk.logprobs
                now = time.monotonic()
                self.longest_pause, latest = max(self.longest_pause, now - latest), now
            expected = (await self.client.score(token_ids=prompt + tokens, **options)).logprobs[len(prompt) - 1 :]
            error = max(abs(got - want) for got, want in zip(logprobs, expected, strict=True))
            if len(tokens) != length or error > tolerance:
                raise RuntimeError(f"a stream gave {len(tokens)} of {length} tokens, with logprobs off by {error}")
            self.checked += 1
            await asyncio.sleep(rng.uniform(0, 2 * self.rest_seconds))


class Saboteur:
    def __init__(self, client: AsyncClient, load: Load, folder: Path, rng: random.Random) -> None:
        self.client, self.load, self.folder, self.rng = client, load, folder, rng
        self.seconds: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)  # Until noticed, and paused.
        self.broken: list[psutil.Process] = []

    async def run(self, count: int) -> None:
        info = await self.client.model_info()
        kinds = itertools.cycle(KINDS)  # Four kinds and three phases, so twelve faults hold every pair.
        index = 0
        for number, phase in zip(range(count), itertools.cycle(["decode", "prefill", "loading"])):
            if phase == "loading":  # The previous fault's replica is being rebuilt.
                if (rebuilt := await self.until(index, lambda _: True)).state == "serving":  # Unless it had no spare.
                    os.kill(rebuilt.ranks[0].pid, signal.SIGKILL)
                await self.until(index, lambda replica: replica.state == "loading" and len(replica.ranks) == info.ranks)
                await asyncio.sleep(self.rng.uniform(0, 1))
            else:
                await self.recover(info.replicas)
                index = self.rng.randrange(info.replicas)
            kind, rank = next(kinds), self.rng.randrange(info.ranks)
            if (kind, phase) == ("hang", "loading"):  # Only heartbeats are watched then, and they outlive a hang.
                kind = "stop"
            noticed, paused = await self.strike(index, rank, kind, phase)
            self.seconds[kind, phase].append((noticed, paused))
            times = f"noticed in {noticed:.2f} s, longest pause {paused:.2f} s"
            print(f"{number + 1}: {kind} in {phase}, replica {index} rank {rank}: {times}", flush=True)
        await self.recover(info.replicas)

    async def strike(self, index: int, rank: int, kind: str, phase: str) -> tuple[float, float]:
        before = await self.until(index, lambda _: True)
        pid = before.ranks[rank].pid
        self.broken += [psutil.Process(each.pid) for each in before.ranks]
        self.load.longest_pause = 0
        (self.folder / "order").write_text(f"{kind} {phase}")
        os.kill(pid, signal.SIGUSR1)
        await self.until(index, lambda replica: all(each.pid != pid for each in replica.ranks))
        noticed = time.time() - float((self.folder / "fired").read_text())
        (self.folder / "fired").unlink()
        checked = self.load.checked
        if any(replica.state == "serving" for replica in (await self.client.status()).replicas):
            await asyncio.sleep(1)
        else:
            await self.until(index, lambda _: self.load.checked > checked)
        return noticed, self.load.longest_pause

    async def recover(self, replicas: int) -> None:
        for index in range(replicas):
            await self.until(index, lambda replica: replica.state == "serving")

    async def until(self, index: int, condition: Callable[[ReplicaStatus], bool]) -> ReplicaStatus:
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not condition(replica := (await self.client.status()).replicas[index]):
                await asyncio.sleep(POLL_SECONDS)
        return replica


async def run(address: str, folder: Path, args: argparse.Namespace) -> None:
    async with AsyncClient(address) as client:
        load = Load(client, args.rest_seconds)
        saboteur = Saboteur(client, load, folder, random.Random(args.seed))
        streams = asyncio.gather(*(load.run(random.Random(f"{args.seed} {each}")) for each in range(args.streams)))
        try:
            await race(saboteur.run(args.faults), asyncio.wait_for(asyncio.shield(streams), None))
        finally:
            report(saboteur.seconds)
        load.running = False
        await streams
        restarts = 0
        for index in range((await client.model_info()).replicas):
            restarts += (await saboteur.until(index, lambda replica: replica.used_pages == 0)).restarts
        if alive := psutil.wait_procs(saboteur.broken, timeout=10)[1]:
            raise RuntimeError(f"ranks of replaced replicas are still there: {alive}")
    print(f"{args.faults} faults, {restarts} restarts, {load.checked} streams right, no page or process left")


def report(seconds: dict[tuple[str, str], list[tuple[float, float]]]) -> None:
    print("| Fault | Phase | Count | Noticed in, median / most (s) | Pause, median / most (s) |\n|---|---|---|---|---|")
    for (kind, phase), pairs in sorted(seconds.items()):
        columns = (f"{statistics.median(times):.2f} / {max(times):.2f}" for times in zip(*pairs, strict=True))
        print(f"| {kind} | {phase} | {len(pairs)} | {' | '.join(columns)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--rest-seconds", type=float, default=0, help="a stream's mean rest between requests")
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().with_name("faults")), os.getenv("PYTHONPATH")]))
    with (
        tempfile.TemporaryDirectory() as folder,
        launched([args.model, *flags], os.environ | {"PYTHONPATH": path, "OARLOCK_FAULTS": folder}) as (address, _),
    ):
        asyncio.run(run(address, Path(folder), args))


if __name__ == "__main__":
    main()
