"""Several ranks as threads of this process, on the reference back end. It costs far less than Ray and gloo."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from oarlock.comm.collectives import Collectives
from oarlock.models.sharding import Shard
from tests.runner.harness import LocalRank


class _Shared(Collectives):
    def __init__(self, shard, barrier, parts):
        super().__init__(shard, torch.device("meta"), "")
        self._barrier, self._parts = barrier, parts

    def _everyones(self, ours):
        self._parts[self.shard.rank] = ours
        self._barrier.wait()
        parts = torch.stack(self._parts)
        self._barrier.wait()
        return parts

    def all_reduce(self, tensor):
        tensor.copy_(self._everyones(tensor).sum(0))

    def all_gather(self, part, parts):
        parts.copy_(self._everyones(part))

    def broadcast(self, tensor):
        tensor.copy_(self._everyones(tensor)[0])

    def exchange(self, number):
        return self._everyones(torch.tensor(number)).tolist()


def on_ranks(ranks, folder, work, **settings):
    """Each rank's `work(rank)`. Every one has a scheduler of its own, and must give it the same requests."""
    barrier, parts = threading.Barrier(ranks, timeout=120), [None] * ranks

    def run(index):
        try:
            collectives = _Shared(Shard(index, ranks), barrier, parts)
            return work(LocalRank(folder, collectives=collectives, gpus=ranks, **settings))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, index) for index in range(ranks)]
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))  # The cause first.
    return [future.result() for future in futures]
