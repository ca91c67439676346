"""What the decoder needs of attention, an MLP, or any other block."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from oarlock.kernels.operands import MatmulInput, Norm
from oarlock.kernels.state import StepShape
from oarlock.models.layers.projection import Projection


class Block(Protocol):
    @property
    def norm(self) -> Norm | None:
        """Of its input. The block before applies it, so that one kernel can end that block and begin this one."""

    @property
    def projections(self) -> Sequence[Projection]: ...

    def __call__(self, x: MatmulInput, residual: Tensor, next_norm: Norm | None, step: StepShape) -> MatmulInput:
        """Adds to the residual, and returns the next block's input."""
