"""Sums and gathers between the ranks of one replica: NCCL on GPUs, gloo on CPUs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore, Store

from oarlock.models.sharding import Shard

_WARM_UP_BYTES = [1 << bits for bits in range(10, 27, 2)]


class Collectives:
    """With one rank there is no process group, and nothing to exchange."""

    def __init__(self, shard: Shard, device: torch.device, store: Store | str) -> None:
        """A string is the path of a file store."""
        self.shard = shard
        self._device = device
        self._active = shard.ranks > 1 and device.type != "meta"
        if self._active:
            dist.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=FileStore(store, shard.ranks) if isinstance(store, str) else store,
                rank=shard.rank,
                world_size=shard.ranks,
                device_id=device if device.type == "cuda" else None,
            )

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For a rehearsal, whose results mean nothing."""
        active, self._active = self._active, False
        try:
            yield
        finally:
            self._active = active

    def all_reduce(self, tensor: Tensor) -> None:
        if self._active:
            dist.all_reduce(tensor)

    def all_gather(self, part: Tensor, parts: Tensor) -> None:
        """parts[r] becomes rank r's part. With no peers to ask, every part is this one."""
        if self._active:
            dist.all_gather_into_tensor(parts.flatten(0, 1), part)
        else:
            parts.copy_(part)

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0."""
        if self._active:
            dist.broadcast(tensor, 0)

    def copy(self, tensor: Tensor, source: int, target: int) -> None:
        """From one rank to another. The rest do nothing."""
        if self.shard.rank == source:
            dist.send(tensor, target)
        elif self.shard.rank == target:
            dist.recv(tensor, source)

    def warm_up(self) -> None:
        """NCCL connects and allocates at the first use of each algorithm, which it chooses by operation and size."""
        if not self._active or self._device.type != "cuda":
            return
        for size in _WARM_UP_BYTES:
            parts = torch.zeros(self.shard.ranks, size // self.shard.ranks // 2, dtype=torch.half, device=self._device)
            self.all_reduce(parts)
            self.all_gather(parts[0].clone(), parts)
            self.broadcast(parts)
        torch.cuda.synchronize(self._device)

    def exchange(self, number: int) -> list[int]:
        """Every rank's number, in rank order. It waits for the device, so it is for start-up."""
        if not self._active:
            return [number]
        numbers = torch.zeros(self.shard.ranks, dtype=torch.int64, device=self._device)
        numbers[self.shard.rank] = number
        self.all_reduce(numbers)
        return numbers.tolist()
