"""Times one rank's share of a decode step on one GPU, with no peers and no collectives."""

import time
from pathlib import Path

import torch

from oarlock.bench.cases import LONG, SHORT
from oarlock.comm.collectives import Collectives
from oarlock.core.plan import CONTINUE, PAGE_TOKENS, Admission, PageGrant, Segment, StepPlan
from oarlock.core.requests import Sampling
from oarlock.core.settings import Settings
from oarlock.engine.loading import load_decoders
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.models.sharding import Shard
from oarlock.runner.runner import STEPS_IN_FLIGHT, Runner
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
    pages, buffers = list(range((_PROMPT_TOKENS + LONG) // PAGE_TOKENS + 1)), decoder.context.buffers
    with buffers.on(buffers.compute_stream):
        runner = Runner(decoder, len(pages), spec.vocab_size)
        runner.warm_up(lambda done, total: None)
        admission = Admission(0, list(range(_PROMPT_TOKENS)), _PROMPT_TOKENS, Sampling())
        runner.launch(StepPlan([admission], [PageGrant(0, 0, pages)], [Segment(0, 0, _PROMPT_TOKENS, 1)]))
        times = []
        for _ in range(LONG):
            runner.launch(StepPlan([], [], [Segment(0, CONTINUE, 1, 1)]))
            if runner.steps_in_flight == STEPS_IN_FLIGHT:
                runner.collect()
            times.append(time.perf_counter())
        runner.collect()
    return 1e3 * (times[-1] - times[SHORT - 1]) / (LONG - SHORT)
