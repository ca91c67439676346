"""The checks, as one rank runs them. Every rank goes through the same stages, in step."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from oarlock.check.reports import Done, Finding, Report, Stage
from oarlock.comm.collectives import Collectives
from oarlock.core.errors import StartupError
from oarlock.core.requests import Request
from oarlock.core.settings import Settings
from oarlock.engine.loading import load_decoders, make_cache
from oarlock.engine.loop import StepLoop
from oarlock.engine.peers import add_across_ranks, connect_peers, count_wrong_sums
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import PEER_ALL_REDUCE_TOKENS
from oarlock.models.decoder import Decoder
from oarlock.models.sharding import Shard
from oarlock.runner.runner import Runner
from oarlock.scheduler.scheduler import Scheduler

_HIDDEN = 8192  # That of a 70B model.
_PREFILL_TOKENS = 2048
_LINK_BYTES = 1 << 25
_LOGPROB_BOUND = {"cuda": 0.25, "cpu": 0.002}  # What rounding each rank's part can explain.

_ON_GPU = "look for this GPU's errors in nvidia-smi -q and dmesg, and leave it out with CUDA_VISIBLE_DEVICES"
_ON_LINK = "NCCL_P2P_DISABLE=1; if that helps, turn off the IOMMU and PCIe ACS, or see nvidia-smi nvlink -e"
_ON_CONNECTING = "NCCL_DEBUG=INFO to see why; a container needs a /dev/shm of 1 GB or more"
_ON_PEERS = "--all-reduce nccl, which is the default"


def check_rank(settings: Settings, names: Sequence[str], rank: int, report: Callable[[Report], None]) -> None:
    try:
        with torch.inference_mode():
            for each in _Checks(settings, names, rank).run():
                report(each)
    except Exception as error:
        report(Done(str(error) or repr(error)))
    else:
        report(Done())
    threading.Event().wait()  # A peer may still be writing to this rank's memory.


class _Checks:
    def __init__(self, settings: Settings, names: Sequence[str], rank: int) -> None:
        self._settings, self._names, self._rank = settings, names, rank
        self._on_gpu = settings.device == "cuda"
        self._device = torch.device("cuda", 0 if settings.share_gpu else rank) if self._on_gpu else torch.device("cpu")
        self._separate = self._on_gpu and not settings.share_gpu
        self._library = "nccl" if self._on_gpu else "gloo"
        self._folder = Path(settings.model)
        self._launcher: Launcher | None = None

    def run(self) -> Iterator[Stage | Finding]:
        settings, device = self._settings, self._device
        if self._on_gpu:
            torch.cuda.set_device(device)
            self._launcher = Launcher(Gpu.of(device), torch.bfloat16, self._folder / "kernels")
        yield Stage("running a model alone", _ON_GPU)
        alone = _logprobs(self._load(replace(settings, gpus=1), Collectives(Shard(), device, "")))
        yield Stage("connecting", _ON_CONNECTING)
        collectives = Collectives(Shard(self._rank, settings.gpus), device, str(self._folder / "store"))
        for rank in range(settings.gpus):
            if rank == self._rank:
                yield Finding(f"{self._names[rank]}: {_describe(device)}")
            collectives.exchange(0)
        collectives.broadcast(first := alone.to(device, copy=True))
        if not _agree(alone, first.cpu(), device):
            yield Finding(f"{self._names[self._rank]} and {self._names[0]} compute different logits alone", _ON_GPU)
        if settings.gpus == 1:
            return
        collectives.warm_up()
        yield from self._links(collectives)
        decoder = self._load(settings, collectives)
        seconds = {self._library: (yield from self._all_reduce(decoder, alone, by_peers=False))}
        if self._on_gpu:
            yield Stage("opening the other GPUs' memory", _ON_PEERS)
            try:
                connect_peers([decoder.context], _HIDDEN)
            except StartupError as error:
                yield from self._say(f"peer: not available. {error}")
            else:
                seconds["peer"] = yield from self._all_reduce(decoder, alone, by_peers=True)
            yield from self._say(_recommend(seconds, settings.share_gpu))

    def _load(self, settings: Settings, collectives: Collectives) -> Decoder:
        return load_decoders(settings, self._folder, self._device, collectives, self._launcher)[0]

    def _say(self, text: str) -> Iterator[Finding]:
        """What every rank knows is said once."""
        if self._rank == 0:
            yield Finding(text)

    def _links(self, collectives: Collectives) -> Iterator[Stage | Finding]:
        names, rank = self._names, self._rank
        pattern = torch.randint(1 << 31, (_LINK_BYTES // 4,), generator=torch.Generator().manual_seed(0))
        pattern = pattern.to(self._device, torch.int32)
        table = [["-"] * len(names) for _ in names]
        for source, target in permutations(range(len(names)), 2):
            link = f"the link from {names[source]} to {names[target]}"
            yield Stage(f"testing {link}", _ON_LINK)
            words = pattern * (rank == source)
            seconds = self._seconds(partial(collectives.copy, words, source, target), collectives)
            if rank == target and not torch.equal(words, pattern):
                yield Finding(f"{link} changed {int((words != pattern).sum())} of {len(words)} words", _ON_LINK)
            rate = collectives.exchange(round(_LINK_BYTES / seconds))[target] / 1e9
            direct = self._separate and torch.cuda.can_device_access_peer(source, target)
            table[source][target] = f"{rate:.1f}" + "*" * direct
        rows = [["", *names], *([name, *row] for name, row in zip(names, table, strict=True))]
        lines = ("".join(cell.ljust(9) for cell in row).rstrip() for row in rows)
        yield from self._say("\nGB/s from each row to each column. A star marks direct access to memory.")
        yield from self._say("\n".join(lines) + "\n")

    def _all_reduce(self, decoder: Decoder, alone: Tensor, by_peers: bool) -> Generator[Stage | Finding, None, float]:
        """Returns the seconds for one token, or infinity if it is faulty."""
        context, kind = decoder.context, "peer" if by_peers else self._library
        collectives, advice = context.collectives, _ON_PEERS if by_peers else _ON_LINK
        sizes = [1, PEER_ALL_REDUCE_TOKENS, *([] if by_peers else [_PREFILL_TOKENS])]
        trials = 200 if self._separate else 4
        yield Stage(f"testing the {kind} all-reduce", advice)
        with context.buffers.on(context.buffers.compute_stream):
            if wrong := count_wrong_sums(context, _HIDDEN, [*sizes, *(n % 31 + 2 for n in range(trials))], by_peers):
                yield Finding(f"the {kind} all-reduce gave {self._names[self._rank]} {wrong} wrong sums", advice)
            seconds = [self._time_all_reduce(decoder, size, by_peers) for size in sizes]
        yield Stage(f"running a model over the {kind} all-reduce", advice)
        together = _logprobs(decoder)
        if differs := not _agree(together, alone, self._device):
            yield Finding(f"over {kind}, {self._names[self._rank]} gets other logits than it does alone", advice)
        if any(collectives.exchange(wrong or differs)):
            return float("inf")
        times = ", ".join(f"{size}: {1e6 * each:,.0f}" for size, each in zip(sizes, seconds, strict=True))
        yield from self._say(
            f"{kind}: sums are exact, and logprobs are within {(together - alone).abs().max():.2g} of one rank's.\n"
            f"  Microseconds, by tokens of width {_HIDDEN}: {times}"
        )
        return seconds[0]

    def _time_all_reduce(self, decoder: Decoder, tokens: int, by_peers: bool) -> float:
        """With its addition to the residual, inside a graph, as in a step."""
        context, repeats = decoder.context, 20 if self._separate and tokens < _PREFILL_TOKENS else 1
        residual, delta = torch.zeros(2, tokens, _HIDDEN, dtype=context.ops.dtype, device=self._device)

        def work() -> None:
            for _ in range(repeats):
                add_across_ranks(context, residual, delta, by_peers)

        return self._seconds(context.backend.graphs.capture(work), context.collectives) / repeats

    def _seconds(self, work: Callable[[], None], collectives: Collectives) -> float:
        """Of a second run. The first connects, or uploads a graph."""
        for _ in range(2):
            collectives.exchange(0)
            began = time.perf_counter()
            work()
            torch.get_device_module(self._device).synchronize()
        return time.perf_counter() - began


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        return "CPU"
    card: Any = torch.cuda.get_device_properties(device)
    memory = "{:.0f} of {:.0f} GB free".format(*(size / 1e9 for size in torch.cuda.mem_get_info(device)))
    return f"{card.name}, sm_{card.major}{card.minor}, {memory}, PCI bus {card.pci_bus_id:02x}"


def _logprobs(decoder: Decoder) -> Tensor:
    """Of a prompt that takes a prefill step and a small one. Each rank schedules for itself, and all do alike."""
    context, pages, vocab_size = decoder.context, 8, decoder.spec.vocab_size
    prompt = [index * 7919 % vocab_size for index in range(context.limits.tokens + 20)]
    torch.get_device_module(context.buffers.device).synchronize()
    with context.buffers.on(context.buffers.compute_stream):
        runner = Runner(decoder, pages, vocab_size)
        runner.warm_up(lambda done, total: None)
        loop = StepLoop(Scheduler(context.limits, make_cache(decoder, pages), 1e9), runner.launch, runner.collect)
        outputs = [output for step in loop.run([Request(0, prompt, score=True)]) for output in step.outputs]
    return torch.tensor([logprob for output in outputs for logprob in output.logprobs or ()])


def _agree(ours: Tensor, theirs: Tensor, device: torch.device) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() < _LOGPROB_BOUND[device.type])


def _recommend(seconds: dict[str, float], shared: bool) -> str:
    if shared:
        return "\nThese ranks share a GPU, so the times say nothing of --all-reduce."
    best = min(seconds, key=lambda kind: seconds[kind])
    return f"\nUse --all-reduce {best}." if seconds[best] < float("inf") else "\nNo all-reduce works on these GPUs."
