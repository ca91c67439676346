"""Where a rank gets its part of each weight."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from oarlock.checkpoint.random_source import RandomSource
from oarlock.checkpoint.stored_source import StoredSource
from oarlock.core.settings import RandomFormat
from oarlock.core.spec import ModelSpec
from oarlock.formats.weight import Weight


class WeightSource(Protocol):
    """Results are contiguous copies on the source's device. Vectors and dense weights have the spec's dtype."""

    def has(self, tensor_name: str) -> bool: ...

    def vector(self, tensor_name: str, length: int, part: range | None = None) -> Tensor:
        """A norm's weight or a bias, of `length` in all."""

    def linear(self, module_name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        """Part of a weight whose whole has `shape`. A quantized one's columns must start at a multiple of 8."""

    def check_all_used(self) -> None:
        """Refuses a tensor that was never asked for and could change the model's output."""

    def close(self) -> None: ...


def open_source(
    folder: Path, spec: ModelSpec, device: torch.device, random_weights: RandomFormat | None
) -> WeightSource:
    if random_weights is not None:
        return RandomSource(spec, device, random_weights)
    return StoredSource(folder, spec, device)
