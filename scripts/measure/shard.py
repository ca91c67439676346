"""Times one rank's share of a decode step on one GPU, with no peers and no collectives."""

import time
from pathlib import Path

import torch

from oarlock.bench.cases import LONG, SHORT
from oarlock.comm.collectives import Collectives
from oarlock.core.plan import PAGE_TOKENS, StepResult
from oarlock.core.requests import Request
from oarlock.core.settings import Settings
from oarlock.engine.loading import load_decoders, make_cache
from oarlock.engine.loop import StepLoop
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.models.sharding import Shard
from oarlock.runner.runner import Runner
from oarlock.scheduler.scheduler import Scheduler
from oarlock.weights.sources.config import read_spec

_PROMPT_TOKENS = 128


def shard_step_milliseconds(settings: Settings, cache: Path) -> float:
    """For one stream, on rank 0 of settings.gpus."""
    folder, device = Path(settings.model), torch.device("cuda")
    spec = read_spec(folder)
    launcher = Launcher(Gpu.of(device), getattr(torch, spec.dtype), cache)
    alone = Collectives(Shard(0, settings.gpus), torch.device("meta"), "")
    decoder, _ = load_decoders(settings, folder, device, alone, launcher, spec=spec)
    torch.cuda.synchronize()
    pages, buffers = (_PROMPT_TOKENS + LONG) // PAGE_TOKENS + 1, decoder.context.buffers
    with buffers.on(buffers.compute_stream):
        runner = Runner(decoder, pages, spec.vocab_size)
        runner.warm_up(lambda done, total: None)

        def collect() -> StepResult:
            """Without the other ranks' shares the tokens mean nothing, so none may end the stream."""
            result = runner.collect()
            return result._replace(token_ids=[0] * len(result.token_ids))

        loop = StepLoop(Scheduler(decoder.context.limits, make_cache(decoder, pages), 1e9), runner.launch, collect)
        request = Request(0, list(range(_PROMPT_TOKENS)), LONG)
        times = [time.perf_counter() for committed in loop.run([request]) if committed.outputs]
    return 1e3 * (times[-1] - times[SHORT - 1]) / (LONG - SHORT)
