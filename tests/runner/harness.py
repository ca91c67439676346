"""One rank in this process, driven by the real scheduler, with no Ray or gRPC."""

from collections import defaultdict

import torch

from oarlock.comm.collectives import Collectives
from oarlock.core.settings import Settings
from oarlock.engine.loading import add_self_draft, load_decoders, make_cache
from oarlock.engine.loop import StepLoop
from oarlock.models.sharding import Shard
from oarlock.runner.runner import Runner
from oarlock.scheduler.scheduler import Scheduler
from oarlock.scheduler.speculation.policy import Speculator
from oarlock.weights.sources.config import read_spec


class LocalRank:
    def __init__(self, folder, target=None, pages=64, collectives=None, **settings):
        """`target` says where the CUDA back end runs; without one, the reference does."""
        self.spec = read_spec(folder)
        self.speculates = "speculation" in settings or "draft" in settings  # Only tests of it pay for its timing.
        settings = Settings(model=str(folder), **{"max_streams": 8} | settings)
        device = target.device if target else torch.device("cpu")
        launcher = target and target.launcher(getattr(torch, self.spec.dtype))
        collectives = collectives or Collectives(Shard(), device, "")
        self.decoder, draft = load_decoders(settings, folder, device, collectives, launcher)
        add_self_draft(self.decoder, spare=1 << 36)
        self.context = self.decoder.context
        layout = self.context.limits.layout  # `pages` are for each page table.
        pages = pages * len(layout.windows) + settings.max_streams * (layout.state_pages + layout.snapshot_pages)
        self.runner = Runner(self.decoder, pages, self.spec.vocab_size, draft)
        self.pages = pages
        self.schedule()
        self.stream = self.context.buffers.compute_stream
        torch.get_device_module(device).synchronize()

    def schedule(self, speculator=None):
        limits, adapter_slots = self.context.limits, self.context.settings.adapter_slots
        cache = make_cache(self.decoder, self.pages)
        self.scheduler = Scheduler(limits, cache, 1e4, adapter_slots, self.spec.long_rope_after, speculator)
        self.loop = StepLoop(self.scheduler, self.runner.launch, self.runner.collect)

    def warm_up(self):
        with self.context.buffers.on(self.stream):
            self.runner.warm_up(lambda done, total: None)
            if self.speculates and (costs := self.runner.measure_costs()):
                self.schedule(Speculator(costs, self.context.settings.speculation == "always"))
        return self

    def run(self, *requests):
        """Each request's (token ids, logprobs)."""
        results = defaultdict(lambda: ([], []))
        with self.context.buffers.on(self.stream):
            for committed in self.loop.run(requests):
                for output in committed.outputs:
                    results[output.id][0].extend(output.token_ids)
                    results[output.id][1].extend(output.logprobs or ())
        return [results[request.id] for request in requests]
