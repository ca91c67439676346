"""Sets words of the device's state from the host, without waiting for the steps that are still running."""

from collections import deque

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from oarlock.kernels.buffers import Buffers

_CAPACITY = 1 << 17  # Words in one upload; more are sent as several.
_IN_FLIGHT = 4


class _Staging:
    """(index, value) pairs on their way: host memory, then a device copy on the side stream, then a scatter."""

    def __init__(self, buffers: Buffers) -> None:
        self.host = buffers.host_tensor(torch.int64, _CAPACITY, 2)
        self.pairs = self.host.numpy()
        self.device = torch.empty_like(self.host, device=buffers.device)
        self.copied = buffers.event()
        self.scattered = buffers.event()


class Uploads:
    def __init__(self, words: Tensor, buffers: Buffers) -> None:
        self._words = words
        self._buffers = buffers
        self._stagings = deque(_Staging(buffers) for _ in range(_IN_FLIGHT))
        self._count = 0

    def put(self, part: Tensor, offset: int, values: ArrayLike) -> None:
        """Sets consecutive words of `part`, a contiguous view of the state, from `offset` on."""
        values = np.asarray(values, dtype=np.int32).ravel()
        self.put_at(part, np.arange(offset, offset + len(values)), values)

    def put_at(self, part: Tensor, offsets: ArrayLike, values: ArrayLike) -> None:
        indices, values = np.asarray(offsets) + int(part.storage_offset()), np.asarray(values)
        while len(indices):
            if self._count == 0:
                self._stagings[0].scattered.synchronize()
            room = self._stagings[0].pairs[self._count : self._count + len(indices)]
            room[:, 0], room[:, 1] = indices[: len(room)], values[: len(room)]
            indices, values = indices[len(room) :], values[len(room) :]
            self._count += len(room)
            if self._count == _CAPACITY:
                self.flush()

    def flush(self) -> None:
        """Later work on the current stream sees all that was put."""
        if self._count == 0:
            return
        staging = self._stagings[0]
        pairs = staging.device[: self._count]
        with self._buffers.on(self._buffers.upload_stream):
            pairs.copy_(staging.host[: self._count], non_blocking=True)
            staging.copied.record()
        staging.copied.wait()
        self._words.scatter_(0, pairs[:, 0], pairs.view(torch.int32)[:, 2])
        staging.scattered.record()
        self._stagings.rotate()
        self._count = 0
