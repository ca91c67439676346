"""One rank in this process, driven by the real scheduler, with no Ray or gRPC."""

from collections import defaultdict
from functools import partial

import torch

from oarlock.comm.collectives import Collectives
from oarlock.core.settings import Settings
from oarlock.engine.loading import add_self_draft, load_decoders
from oarlock.models.sharding import Shard
from oarlock.runner.runner import STEPS_IN_FLIGHT, Runner
from oarlock.scheduler.scheduler import Scheduler
from oarlock.scheduler.speculation.policy import Speculator
from oarlock.weights.sources.config import read_spec


class LocalRank:
    def __init__(self, folder, target=None, pages=64, **settings):
        """`target` says where the CUDA back end runs; without one, the reference does."""
        self.spec = read_spec(folder)
        self.speculates = "speculation" in settings or "draft" in settings  # Only tests of it pay for its timing.
        settings = Settings(model=str(folder), **{"max_streams": 8} | settings)
        device = target.device if target else torch.device("cpu")
        launcher = target and target.launcher(getattr(torch, self.spec.dtype))
        self.decoder, draft = load_decoders(settings, folder, device, Collectives(Shard(), device, ""), launcher)
        add_self_draft(self.decoder, spare=1 << 36)
        self.context = self.decoder.context
        self.runner = Runner(self.decoder, pages, self.spec.vocab_size, draft)
        sizes = (self.context.limits, pages, settings.prefix_cache, 1e4, settings.adapter_slots)
        self.make_scheduler = partial(Scheduler, *sizes, self.spec.long_rope_after)
        self.scheduler = self.make_scheduler()
        self.stream = self.context.buffers.compute_stream
        torch.get_device_module(device).synchronize()

    def warm_up(self):
        with self.context.buffers.on(self.stream):
            self.runner.warm_up(lambda done, total: None)
            if self.speculates and (costs := self.runner.measure_costs()):
                self.scheduler = self.make_scheduler(Speculator(costs, self.context.settings.speculation == "always"))
        return self

    def run(self, *requests):
        """Each request's (token ids, logprobs)."""
        results = defaultdict(lambda: ([], []))
        for request in requests:
            self.scheduler.submit(request)
        with self.context.buffers.on(self.stream):
            while not self.scheduler.idle:
                if plan := self.scheduler.plan():
                    self.runner.launch(plan)
                if not plan or self.runner.steps_in_flight == STEPS_IN_FLIGHT:
                    for output in self.scheduler.commit(self.runner.collect()):
                        results[output.id][0].extend(output.token_ids)
                        results[output.id][1].extend(output.logprobs or ())
        return [results[request.id] for request in requests]
