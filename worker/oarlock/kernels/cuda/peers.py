"""The memory through which the ranks of one host all-reduce a few tokens: csrc/elementwise/peer_all_reduce.cuh."""

import ctypes
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from cuda.bindings import driver
from torch import Tensor

from oarlock.kernels.cuda.runtime.driver import call
from oarlock.kernels.limits import PEER_ALL_REDUCE_TOKENS
from oarlock.kernels.operands import VEC8
from oarlock.models.sharding import Shard

LETTER_BYTES = 32
_HANDLE = struct.Struct("8q")


def inbox_bytes(ranks: int, hidden: int) -> int:
    return 2 * PEER_ALL_REDUCE_TOKENS * ranks * hidden // VEC8 * LETTER_BYTES


@dataclass(frozen=True, slots=True)
class Peers:
    inboxes: Tensor  # int64 [ranks]: addresses.
    exchanges: Tensor  # int32 [PEER_ALL_REDUCE_TOKENS]
    rank: int
    hidden: int  # The widest that it can add.
    patience_seconds: float

    @classmethod
    def connect(
        cls, device: torch.device, shard: Shard, hidden: int, patience: float, exchange: Callable[[int], list[int]]
    ) -> Self:
        """`exchange` gathers a number from every rank. The memory lasts as long as the process."""
        size = inbox_bytes(shard.ranks, hidden)
        own = call(driver.cuMemAlloc, size)  # Not torch's, which may be a part of a larger allocation.
        call(driver.cuMemsetD8, own, 0, size)
        torch.cuda.synchronize(device)
        handle = call(driver.cuIpcGetMemHandle, own)
        words = [exchange(word) for word in _HANDLE.unpack(ctypes.string_at(handle.getPtr(), _HANDLE.size))]
        addresses = []
        for peer, theirs in enumerate(zip(*words, strict=True)):
            ctypes.memmove(handle.getPtr(), _HANDLE.pack(*theirs), _HANDLE.size)
            flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
            status, address = (0, own) if peer == shard.rank else driver.cuIpcOpenMemHandle(handle, flags)
            # Every rank must give up together, or the others would wait for this one's sums.
            for rank, code in enumerate(exchange(int(status))):
                if code:
                    raise RuntimeError(f"rank {rank} cannot open that of rank {peer} ({driver.CUresult(code).name})")
            addresses.append(int(address))
        return cls.at(torch.tensor(addresses, device=device), shard.rank, hidden, patience)

    @classmethod
    def at(cls, inboxes: Tensor, rank: int, hidden: int, patience: float) -> Self:
        return cls(inboxes, inboxes.new_zeros(PEER_ALL_REDUCE_TOKENS, dtype=torch.int32), rank, hidden, patience)

    @property
    def argument(self) -> dict[str, Any]:
        return {
            "inboxes": self.inboxes,
            "exchanges": self.exchanges,
            "rank": self.rank,
            "tokens": PEER_ALL_REDUCE_TOKENS,
            "vec8s": self.hidden // VEC8,
            "patience_seconds": self.patience_seconds,
        }
