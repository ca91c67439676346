"""An FP8 weight plus a 4-bit correction: three quarters of the bytes of a 16-bit weight, and nearly its values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.weights.formats.quantized import QuantizedWeight


@dataclass(frozen=True, slots=True, eq=False)
class CorrectedWeight:
    base: QuantizedWeight  # E4M3 with row scales and nothing else.
    correction: QuantizedWeight  # Symmetric UINT4 in groups of 128, with the same row scales.

    @property
    def shape(self) -> tuple[int, int]:
        return self.base.shape

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return (self.base.dequantize(torch.float32) + self.correction.dequantize(torch.float32)).to(dtype)
