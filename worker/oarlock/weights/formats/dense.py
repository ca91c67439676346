"""A weight of plain floating-point numbers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True, eq=False)
class DenseWeight:
    values: Tensor  # [rows, columns]

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def layout(self) -> Hashable:
        """What two weights must share for their rows to be joined."""
        return self.values.dtype, self.shape[1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"values": self.values}

    def map_rows(self, fn: Callable[[Tensor], Tensor]) -> "DenseWeight":
        return DenseWeight(fn(self.values))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)
