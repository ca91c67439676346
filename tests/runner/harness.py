"""One rank in this process, driven by the real scheduler, with no Ray or gRPC."""

from collections import defaultdict

import torch

from oarlock.checkpoint.config import read_spec
from oarlock.checkpoint.source import open_source
from oarlock.comm.collectives import Collectives
from oarlock.core.settings import Settings
from oarlock.core.sharding import Shard
from oarlock.engine.loading import make_context
from oarlock.models.builder import build_decoder
from oarlock.runner.runner import STEPS_IN_FLIGHT, Runner
from oarlock.scheduler.scheduler import Scheduler


class LocalRank:
    def __init__(self, folder, target=None, pages=64, **settings):
        """`target` says where the CUDA back end runs; without one, the reference does."""
        self.spec = read_spec(folder)
        settings = Settings(model=str(folder), **{"max_streams": 8} | settings)
        device = target.device if target else torch.device("cpu")
        launcher = target and target.launcher(getattr(torch, self.spec.dtype))
        self.context = make_context(settings, self.spec, device, Collectives(Shard(), device, ""), launcher)
        source = open_source(folder, self.spec, device, settings.random_weights)
        self.decoder = build_decoder(self.context, self.spec, source, lambda done: None)
        self.runner = Runner(self.decoder, pages, self.spec.vocab_size)
        self.scheduler = Scheduler(
            self.context.backend.state.limits,
            pages,
            settings.prefix_cache,
            1e4,
            settings.adapter_slots,
            self.spec.long_rope_after,
        )
        self.stream = self.context.buffers.compute_stream
        torch.get_device_module(device).synchronize()

    def warm_up(self):
        with self.context.buffers.on(self.stream):
            self.runner.warm_up(lambda done, total: None)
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
