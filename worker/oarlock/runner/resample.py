"""The end of a step with constrained segments: their tokens are drawn again, under masks made while the layers ran.

The step's own graph is the usual one, so other steps pay nothing and no large graph is captured twice.
"""

from collections.abc import Hashable, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.core.plan import mask_words
from oarlock.kernels.limits import BATCH_INVARIANT_TOKENS
from oarlock.kernels.state import Masks
from oarlock.models.decoder import Decoder
from oarlock.runner.batch import Work, padded

Mask = NDArray[np.int32]


class Resampler:
    def __init__(self, decoder: Decoder, token_limit: int) -> None:
        limits, buffers = decoder.context.limits, decoder.context.buffers
        sizes = [limits.logits, limits.slots * mask_words(token_limit)]
        self._buffers = buffers
        self._host = buffers.host_tensor(torch.int32, sum(sizes))  # The indices and then the bits, for one copy.
        self._device = torch.zeros_like(self._host, device=buffers.device)
        self._copied = buffers.event()
        host_indices, host_bits = self._host.split(sizes)
        self._indices, self._bits = host_indices.numpy(), host_bits.view(limits.slots, -1).numpy()
        indices, bits = self._device.split(sizes)
        self._sizes = sorted({min(BATCH_INVARIANT_TOKENS, limits.logits), limits.logits})
        self.work: Work = {
            self.key(rows): partial(
                decoder.head.resample, Masks(indices[:rows], bits.view(limits.slots, -1)), token_limit
            )
            for rows in self._sizes
        }

    def key(self, logits: int) -> Hashable:
        """Of the work for a step with so many rows of logits."""
        return "resample", padded(logits, self._sizes)

    def upload(self, masks: Mapping[int, Mask]) -> None:
        """By row of logits. The previous resample must have finished; the copy runs beside the step's layers."""
        self._indices[:] = -1
        for index, (row, mask) in enumerate(masks.items()):
            self._indices[row], self._bits[index] = index, mask
        words = self._indices.size + self._bits[: len(masks)].size
        with self._buffers.on(self._buffers.upload_stream):
            self._device[:words].copy_(self._host[:words], non_blocking=True)
            self._copied.record()
        self._copied.wait()
