"""Times one rank's share of a decode step on one GPU, with no peers and no calls of NCCL."""

import time
from pathlib import Path

import torch
from cuda.bindings import driver

from oarlock.bench.cases import LONG, SHORT
from oarlock.comm.collectives import Collectives
from oarlock.core.plan import StepResult
from oarlock.core.requests import Request
from oarlock.core.settings import Settings
from oarlock.engine.loading import load_decoders, make_cache
from oarlock.engine.loop import StepLoop
from oarlock.kernels.cuda.ops import CudaOps
from oarlock.kernels.cuda.peers import LETTER_BYTES, Peers, inbox_bytes
from oarlock.kernels.cuda.runtime.driver import call
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import VEC8
from oarlock.models.decoder import Decoder
from oarlock.models.sharding import Shard
from oarlock.runner.runner import Runner
from oarlock.scheduler.scheduler import Scheduler
from oarlock.weights.sources.config import read_spec

_PROMPT_TOKENS = 128


def shard_step_milliseconds(settings: Settings, cache: Path) -> dict[str, float]:
    """For one stream, on rank 0 of settings.gpus, by the kind of all-reduce."""
    decoder = load_shard(settings, cache)
    times = {"nccl": step_milliseconds(decoder)}
    if settings.gpus > 1:
        be_own_peers(decoder)
        times["peer"] = step_milliseconds(decoder)
    return times


def load_shard(settings: Settings, cache: Path) -> Decoder:
    folder, device = Path(settings.model), torch.device("cuda", 0)
    spec = read_spec(folder)
    launcher = Launcher(Gpu.of(device), getattr(torch, spec.dtype), cache)
    alone = Collectives(Shard(0, settings.gpus), torch.device("meta"), "")
    return load_decoders(settings, folder, device, alone, launcher, spec=spec)[0]


def be_own_peers(decoder: Decoder) -> None:
    """What rank 0 sends to a peer lands where that peer's part is awaited. So it stores and sums, and never waits."""
    context, hidden = decoder.context, decoder.spec.hidden
    assert isinstance(context.ops, CudaOps)
    ranks, inbox = context.shard.ranks, int(call(driver.cuMemAlloc, inbox_bytes(context.shard.ranks, hidden)))
    call(driver.cuMemsetD8, inbox, 0, inbox_bytes(ranks, hidden))
    addresses = inbox + torch.arange(ranks, device=context.buffers.device) * (hidden // VEC8 * LETTER_BYTES)
    context.ops.use_peers(Peers.at(addresses, 0, hidden, patience=1))


def step_milliseconds(decoder: Decoder) -> float:
    buffers, limits = decoder.context.buffers, decoder.context.limits
    pages = 2 * limits.layout.sequence_pages(_PROMPT_TOKENS + LONG, limits.tokens)
    torch.cuda.synchronize()
    with buffers.on(buffers.compute_stream):
        runner = Runner(decoder, pages, decoder.spec.vocab_size)
        runner.warm_up(lambda done, total: None)

        def collect() -> StepResult:
            """Without the other ranks' shares the tokens mean nothing, so none may end the stream."""
            result = runner.collect()
            return result._replace(token_ids=[0] * len(result.token_ids))

        loop = StepLoop(Scheduler(limits, make_cache(decoder, pages), 1e9), runner.launch, collect)
        request = Request(0, list(range(_PROMPT_TOKENS)), LONG)
        times = [time.perf_counter() for committed in loop.run([request]) if committed.outputs]
    return 1e3 * (times[-1] - times[SHORT - 1]) / (LONG - SHORT)
