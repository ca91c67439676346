"""Serves each MODEL on this host, breaks the server under load, checks every stream and reports the pauses.

Flags that are not listed here go to `oarlock serve`, such as --gpus 2 --replicas 2 --lora NAME=PATH.
"""

import argparse
import asyncio
import itertools
import os
import random
import shutil
import signal
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from oarlock import AsyncClient
from oarlock.api.generation_pb2 import ReplicaStatus
from oarlock.bench.server import launched
from oarlock.core.tasks import race
from oarlock.core.temporary import temporary_root
from oarlock.weights.sources.locate import locate

RANK_KINDS = ("kill", "exception", "stop", "hang")  # A stop freezes the process, and a hang only its main thread.
PHASES = ("decode", "prefill", "loading")
# A rank is killed after the files were swapped, while Ray's head is frozen, or while the temporary folder is full.
SURROUNDINGS = ("swap", "head", "full")
MASKS = "masks"  # The mask worker is frozen.
DIVERGE = "diverge"  # One rank's copy of a token is changed.
KINDS = (*RANK_KINDS, *SURROUNDINGS, MASKS, DIVERGE)
PATIENCE_SECONDS = 600
POLL_SECONDS = 0.05
SMALL_DISK_BYTES = 1 << 30


class Strike(NamedTuple):
    kind: str
    phase: str
    noticed_seconds: float
    paused_seconds: float


class Outcome(NamedTuple):
    strikes: list[Strike]
    streams: int
    cpu_seconds: float


def faults(kinds: list[str]) -> Iterator[tuple[str, str]]:
    """Kinds with their phases, for ever. Four kinds and three phases, so twelve faults hold every pair."""
    pairs = [*zip(RANK_KINDS * 3, PHASES * 4, strict=True), *((kind, "decode") for kind in KINDS[len(RANK_KINDS) :])]
    return itertools.cycle(pair for pair in pairs if pair[0] in kinds)


class Load:
    """Streams whose tokens are scored again afterwards: a lost, repeated or changed one would shift the logprobs."""

    def __init__(self, client: AsyncClient, rest_seconds: float) -> None:
        self.client, self.rest_seconds = client, rest_seconds
        self.checked = 0
        self.longest_pause = 0.0
        self.running = True
        self._waiting_since: dict[random.Random, float] = {}  # For each open stream's next token.

    async def go_on(self) -> None:
        """Returns once every stream that is open now has had another token."""
        now = time.monotonic()
        async with asyncio.timeout(PATIENCE_SECONDS):
            while min(self._waiting_since.values(), default=now) < now:
                await asyncio.sleep(POLL_SECONDS)

    async def run(self, rng: random.Random) -> None:
        info = await self.client.model_info()
        tolerance = 0.01 if info.device_name == "CPU" else 0.5
        while self.running:
            prompt = rng.choices(range(info.vocab_size), k=rng.randint(2, 100))
            length, adapter = rng.randint(20, 100), rng.choice([None, *info.adapters])
            options = {"adapter": adapter, "timeout": PATIENCE_SECONDS}
            tokens, logprobs, self._waiting_since[rng] = [], [], time.monotonic()
            async for chunk in self.client.stream(
                token_ids=prompt, max_tokens=length, ignore_eos=True, temperature=1, logprobs=0, **options
            ):
                tokens += chunk.token_ids
                logprobs += chunk.logprobs
                now = time.monotonic()
                self.longest_pause = max(self.longest_pause, now - self._waiting_since[rng])
                self._waiting_since[rng] = now
            del self._waiting_since[rng]
            expected = (await self.client.score(token_ids=prompt + tokens, **options)).logprobs[len(prompt) - 1 :]
            error = max(abs(got - want) for got, want in zip(logprobs, expected, strict=True))
            if len(tokens) != length or error > tolerance:
                raise RuntimeError(f"a stream gave {len(tokens)} of {length} tokens, with logprobs off by {error}")
            self.checked += 1
            await asyncio.sleep(rng.uniform(0, 2 * self.rest_seconds))


class Saboteur:
    def __init__(self, client: AsyncClient, load: Load, server: psutil.Process, folder: Path, shard: str) -> None:
        self.client, self.load, self.server, self.folder, self.shard = client, load, server, folder, shard
        self.rng = random.Random(shard)
        self.strikes: list[Strike] = []
        self.broken: list[psutil.Process] = []
        self.cpu_seconds: Counter[int] = Counter()  # By process, as last seen.

    async def run(self, count: int, kinds: list[str]) -> None:
        info = await self.client.model_info()
        first_answer, index = await self.answer(), 0
        possible = [kind for kind in kinds if {MASKS: info.has_tokenizer, DIVERGE: info.ranks > 1}.get(kind, True)]
        for kind, phase in itertools.islice(faults(possible), count):
            if phase == "loading":  # The previous fault's replica is being rebuilt.
                if (rebuilt := await self.until(index, lambda _: True)).state == "serving":  # Unless it had no spare.
                    self.note_cpu_time()
                    os.kill(rebuilt.ranks[0].pid, signal.SIGKILL)
                await self.until(index, lambda replica: replica.state == "loading" and len(replica.ranks) == info.ranks)
                await asyncio.sleep(self.rng.uniform(0, 1))
            else:
                await self.recover(info.replicas)
                index = self.rng.randrange(info.replicas)
            await self.inflict(kind, phase, index, self.rng.randrange(info.ranks))
        await self.recover(info.replicas)
        for _ in range(info.replicas):
            if max(abs(now - then) for now, then in zip(await self.answer(), first_answer, strict=True)) > 0.5:
                raise RuntimeError("the server's model has changed")
        if alive := psutil.wait_procs(self.broken, timeout=10)[1]:
            raise RuntimeError(f"processes that were replaced are still there: {alive}")
        if info.replicas > 1 and any(strike.kind == "head" for strike in self.strikes):
            self.descendant("gcs_server").kill()  # Nothing can be rebuilt after this, so it comes last.
            await self.inflict("kill", "decode", index, 0, label="dead head")
        self.note_cpu_time()

    async def answer(self) -> list[float]:
        return (await self.client.score(token_ids=list(range(1, 40)), timeout=PATIENCE_SECONDS)).logprobs

    async def inflict(self, kind: str, phase: str, index: int, rank: int, label: str = "") -> None:
        self.load.longest_pause = 0
        self.note_cpu_time()
        with self.surrounded(kind):
            if kind == MASKS:
                noticed = await self.freeze_mask_worker()
            else:
                noticed = await self.strike(index, rank, "kill" if kind in SURROUNDINGS else kind, phase)
            await asyncio.sleep(3 * (kind in SURROUNDINGS))  # In which a rebuild begins.
        await self.load.go_on()
        self.strikes.append(strike := Strike(label or kind, phase, noticed, self.load.longest_pause))
        times = f"noticed in {noticed:.2f} s, longest pause {strike.paused_seconds:.2f} s"
        print(
            f"{self.shard}.{len(self.strikes)}: {strike.kind} in {phase}, replica {index} rank {rank}: {times}",
            flush=True,
        )

    @contextmanager
    def surrounded(self, kind: str) -> Iterator[None]:
        if kind == "swap":
            for path in list((self.folder / "model").iterdir()):
                (self.folder / "other").write_text("another file")
                os.replace(self.folder / "other", path)
        if kind == "head":
            (head := self.descendant("gcs_server")).suspend()
        if kind == "full":
            filler = temporary_root() / "filler"
            with suppress(OSError):
                filler.write_bytes(bytes(shutil.disk_usage(temporary_root()).total))
        try:
            yield
        finally:
            if kind == "head":
                head.resume()
            if kind == "full":
                filler.unlink()

    async def strike(self, index: int, rank: int, kind: str, phase: str) -> float:
        """Returns the seconds until it was noticed."""
        before = await self.until(index, lambda _: True)
        pid = before.ranks[rank].pid
        self.broken += [psutil.Process(each.pid) for each in before.ranks]
        (self.folder / "order").write_text(f"{kind} {phase}")
        os.kill(pid, signal.SIGUSR1)
        await self.until(index, lambda replica: all(each.pid != pid for each in replica.ranks))
        noticed = time.time() - float((self.folder / "fired").read_text())
        (self.folder / "fired").unlink()
        return noticed

    async def freeze_mask_worker(self) -> float:
        async def constrained() -> None:
            result = await self.client.generate(token_ids=[5], choices=["a", "b"], timeout=PATIENCE_SECONDS)
            if result.text.strip() not in ("a", "b"):
                raise RuntimeError(f"a constrained request gave {result.text!r}")

        async def restarts() -> int:
            return sum(replica.restarts for replica in (await self.client.status()).replicas)

        await constrained()
        (worker := self.descendant("mask_worker")).suspend()
        self.broken.append(worker)
        began, earlier = time.monotonic(), await restarts()
        async with asyncio.timeout(PATIENCE_SECONDS):
            while worker.is_running():  # A request may go to another replica.
                await asyncio.gather(*(constrained() for _ in range(4)))
        if await restarts() > earlier:
            raise RuntimeError("a frozen mask worker took its replica with it")
        return time.monotonic() - began

    def descendant(self, name: str) -> psutil.Process:
        for process in self.server.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if any(word.endswith(name) for word in process.cmdline()[:4]):
                    return process
        raise RuntimeError(f"the server has no {name}")

    def note_cpu_time(self) -> None:
        for process in (psutil.Process(), self.server, *self.server.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                self.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])

    async def recover(self, replicas: int) -> None:
        for index in range(replicas):
            await self.until(index, lambda replica: replica.state == "serving")

    async def until(self, index: int, condition: Callable[[ReplicaStatus], bool]) -> ReplicaStatus:
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not condition(replica := (await self.client.status()).replicas[index]):
                await asyncio.sleep(POLL_SECONDS)
        return replica


async def break_server(
    address: str, pid: int, folder: Path, shard: str, count: int, args: argparse.Namespace
) -> Outcome:
    async with AsyncClient(address) as client:
        load = Load(client, args.rest_seconds)
        saboteur = Saboteur(client, load, psutil.Process(pid), folder, shard)
        streams = asyncio.gather(*(load.run(random.Random(f"{shard} {each}")) for each in range(args.streams)))
        await race(saboteur.run(count, args.kinds), asyncio.wait_for(asyncio.shield(streams), None))
        load.running = False
        await streams
        for index in range((await client.model_info()).replicas):
            await saboteur.until(index, lambda replica: replica.used_pages == 0)
    return Outcome(saboteur.strikes, load.checked, saboteur.cpu_seconds.total())


def run_shard(number: int, args: argparse.Namespace, flags: list[str]) -> Outcome:
    """With a server of its own, on links to the model's files, which it may replace."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().with_name("faults")), os.getenv("PYTHONPATH")]))
    count = len(range(number, args.faults, args.shards))
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Not in TMPDIR, which a fault may fill.
        (model := Path(scratch, "model")).mkdir()
        for file in locate(args.models[number % len(args.models)], None).iterdir():
            (model / file.name).symlink_to(file)
        with launched([str(model), *flags], os.environ | {"PYTHONPATH": path, "OARLOCK_FAULTS": scratch}) as server:
            return asyncio.run(break_server(*server, Path(scratch), str(args.seed + number), count, args))


def report(outcomes: list[Outcome]) -> None:
    seconds = defaultdict(list)
    for kind, phase, *times in (strike for outcome in outcomes for strike in outcome.strikes):
        seconds[kind, phase].append(times)
    print("| Fault | Phase | Count | Noticed in, median / most (s) | Pause, median / most (s) |\n|---|---|---|---|---|")
    for (kind, phase), pairs in sorted(seconds.items()):
        columns = (f"{statistics.median(times):.2f} / {max(times):.2f}" for times in zip(*pairs, strict=True))
        print(f"| {kind} | {phase} | {len(pairs)} | {' | '.join(columns)} |")
    count, streams = sum(map(len, seconds.values())), sum(outcome.streams for outcome in outcomes)
    cpu = sum(outcome.cpu_seconds for outcome in outcomes) / max(count, 1)
    print(f"{count} faults, {streams} streams right, no page or process left; {cpu:.1f} CPU seconds a fault")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", metavar="MODEL", nargs="+")
    parser.add_argument("--faults", type=int, default=200, help="over all shards")
    parser.add_argument("--shards", type=int, help="servers that run at once; by default one for each model")
    usual = [kind for kind in KINDS if kind != "full"]
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=usual, help="by default all but full")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--rest-seconds", type=float, default=0, help="a stream's mean rest between requests")
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    args.shards = max(args.shards or 0, len(args.models))
    if "full" in args.kinds and (args.shards > 1 or shutil.disk_usage(temporary_root()).total > SMALL_DISK_BYTES):
        parser.error("full needs one shard, and a TMPDIR that is a file system of its own, of up to 1 GiB")
    with ProcessPoolExecutor(args.shards) as processes:
        shards = [processes.submit(run_shard, number, args, flags) for number in range(args.shards)]
        report([shard.result() for shard in shards])


if __name__ == "__main__":
    main()
