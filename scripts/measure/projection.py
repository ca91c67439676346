"""Projects a large model's time a token: a small model runs the steps that the large one's costs would choose."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from oarlock.comm.collectives import Collectives
from oarlock.core.plan import CONTINUE, NOT_DRAFTED, PAGE_TOKENS, StepPlan, StepResult
from oarlock.core.requests import Request
from oarlock.core.settings import Settings
from oarlock.core.speculation import Costs, seconds_for
from oarlock.engine.loading import load_decoders, make_cache
from oarlock.engine.loop import StepLoop
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.models.sharding import Shard
from oarlock.runner.runner import Runner
from oarlock.scheduler.scheduler import Scheduler
from oarlock.scheduler.speculation.policy import Speculator
from oarlock.weights.sources.config import read_spec


@dataclass(slots=True)
class Tally:
    """Of one stream's steps after its prompt."""

    tokens: int = 0
    seconds: float = 0
    plain_steps: int = 0
    lookup_steps: int = 0
    draft_steps: int = 0
    draft_tokens: int = 0
    tokens_from_drafts: int = 0

    def add(self, costs: Costs, plan: StepPlan, result: StepResult, tokens: int) -> None:
        [segment] = plan.segments
        self.tokens += tokens
        if not plan.verify:
            self.plain_steps += 1
            self.seconds += costs.decode[1]
            return
        self.seconds += seconds_for(costs.verify, segment.count + plan.verify.alternates)
        [proposer] = (each for each in costs.proposers if each.name == plan.verify.proposer)
        if not proposer.seconds:
            self.lookup_steps += 1
            return
        drafted = segment.count - 1 - result.token_ids.count(NOT_DRAFTED)
        self.seconds += drafted * proposer.seconds[1]
        self.draft_steps += 1
        self.draft_tokens += drafted
        self.tokens_from_drafts += tokens


class Projector:
    CONTEXT = 1024

    def __init__(self, folder: Path, costs: Costs, kernel_cache: Path) -> None:
        """It uses a GPU if there is one, which changes only how long the counting takes."""
        device, launcher = torch.device("cpu"), None
        if torch.cuda.is_available():
            device = torch.device("cuda", 0)
            launcher = Launcher(Gpu.of(device), getattr(torch, read_spec(folder).dtype), kernel_cache)
        settings = Settings(
            model=str(folder), max_streams=1, step_tokens=128, max_context=self.CONTEXT, prefix_cache=False
        )
        decoder, _ = load_decoders(settings, folder, device, Collectives(Shard(), device, ""), launcher)
        decoder.add_drafts()
        pages = self.CONTEXT // PAGE_TOKENS
        self._costs = costs
        self._buffers = decoder.context.buffers
        runner = Runner(decoder, pages, decoder.spec.vocab_size)
        cache, speculator = make_cache(decoder, pages), Speculator(costs, forced=False)
        scheduler = Scheduler(decoder.context.limits, cache, 1e9, speculator=speculator)
        self._loop = StepLoop(scheduler, runner.launch, runner.collect)
        torch.get_device_module(device).synchronize()
        with self._buffers.on(self._buffers.compute_stream):
            runner.warm_up(lambda done, total: None)

    def run(self, requests: Iterable[Request]) -> Tally:
        """One after another. As in a server, a step that is launched before a stop is seen counts for nothing."""
        tally = Tally()
        with self._buffers.on(self._buffers.compute_stream):
            for request in requests:
                for plan, result, outputs in self._loop.run([request]):
                    if outputs and plan.segments[0].start == CONTINUE:
                        tally.add(self._costs, plan, result, len(outputs))
        return tally
