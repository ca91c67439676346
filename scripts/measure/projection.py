"""Projects a large model's time a token: a small model runs the steps that the large one's costs would choose."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from oarlock.comm.collectives import Collectives
from oarlock.core.plan import NOT_DRAFTED, PAGE_TOKENS, Costs, StepPlan, StepResult
from oarlock.core.requests import Request
from oarlock.core.settings import Settings
from oarlock.engine.loading import load_decoders
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.models.sharding import Shard
from oarlock.runner.runner import STEPS_IN_FLIGHT, Runner
from oarlock.scheduler.scheduler import Scheduler
from oarlock.scheduler.speculation.policy import Speculator, seconds_for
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
            self.seconds += costs.plain[1]
            return
        self.seconds += seconds_for(costs.verify, segment.count + plan.verify.alternates)
        if plan.verify.proposer == "lookup":
            self.lookup_steps += 1
            return
        drafted = segment.count - 1 - result.token_ids.count(NOT_DRAFTED)
        self.seconds += drafted * costs.guess[1]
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
        settings = Settings(model=str(folder), max_streams=1, step_tokens=128, max_context=self.CONTEXT)
        decoder, _ = load_decoders(settings, folder, device, Collectives(Shard(), device, ""), launcher)
        decoder.add_drafts()
        pages = self.CONTEXT // PAGE_TOKENS
        self._costs = costs
        self._buffers = decoder.context.buffers
        self._runner = Runner(decoder, pages, decoder.spec.vocab_size)
        self._scheduler = Scheduler(decoder.context.limits, pages, False, 1e9, speculator=Speculator(costs, False))
        torch.get_device_module(device).synchronize()
        with self._buffers.on(self._buffers.compute_stream):
            self._runner.warm_up(lambda done, total: None)

    def run(self, requests: Iterable[Request]) -> Tally:
        """One after another. As in a server, a step that is launched before a stop is seen counts for nothing."""
        scheduler, runner, tally = self._scheduler, self._runner, Tally()
        plans: deque[StepPlan] = deque()
        with self._buffers.on(self._buffers.compute_stream):
            for request in requests:
                scheduler.submit(request)
                while not scheduler.idle:
                    if plan := scheduler.plan():
                        runner.launch(plan)
                        plans.append(plan)
                    if not plan or len(plans) == STEPS_IN_FLIGHT:
                        oldest, result = plans.popleft(), runner.collect()
                        if (outputs := scheduler.commit(result)) and oldest.segments[0].start < 0:
                            tally.add(self._costs, oldest, result, len(outputs))
        return tally
