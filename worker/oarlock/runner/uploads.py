"""Sets words of the device's state from the host, without waiting for the steps that are still running.

A request's first token waits for this, so it makes few calls into numpy and torch.
"""

from array import array
from collections import deque
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from oarlock.kernels.buffers import Buffers

_CAPACITY = 1 << 17  # Words in one upload; more are sent as several.
_IN_FLIGHT = 4


class _Staging:
    """Host memory from which the device scatters."""

    def __init__(self, buffers: Buffers) -> None:
        self.indices, self.mapped_indices = buffers.mapped(torch.int64, _CAPACITY)
        self.values, self.mapped_values = buffers.mapped(torch.int32, _CAPACITY)
        self.scattered = buffers.event()


class Uploads:
    def __init__(self, words: Tensor, buffers: Buffers) -> None:
        self._words = words
        self._stagings = deque(_Staging(buffers) for _ in range(_IN_FLIGHT))
        self._indices, self._values = array("q"), array("i")

    def put(self, part: Tensor, offset: int, values: ArrayLike) -> None:
        """Sets consecutive words of `part`, a contiguous view of the state, from `offset` on."""
        words, first = np.asarray(values, dtype=np.int32), int(part.storage_offset()) + offset
        self._indices.extend(range(first, first + words.size))
        self._values.frombytes(words.tobytes())

    def put_at(self, part: Tensor, offsets: Iterable[int], values: Iterable[int]) -> None:
        first = int(part.storage_offset())
        self._indices.extend(first + offset for offset in offsets)
        self._values.extend(values)

    def flush(self) -> None:
        """Later work on the current stream sees all that was put."""
        while count := min(len(self._indices), _CAPACITY):
            staging = self._stagings[0]
            self._stagings.rotate()
            staging.scattered.synchronize()
            staging.indices[:count], staging.values[:count] = self._indices[:count], self._values[:count]
            del self._indices[:count], self._values[:count]
            self._words.scatter_(0, staging.mapped_indices[:count], staging.mapped_values[:count])
            staging.scattered.record()
