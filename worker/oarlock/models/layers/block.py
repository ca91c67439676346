"""What the decoder needs of attention, an MLP, or any other block."""

from collections.abc import Sequence
from typing import Protocol

from oarlock.kernels.operands import MatmulInput
from oarlock.kernels.state import StepShape
from oarlock.models.layers.projection import Projection
from oarlock.models.layers.residual import BlockOutput, InputNorm


class Block(Protocol):
    """It is built from its spec and a `Loader`, and reserves its scratch memory then."""

    @property
    def norm(self) -> InputNorm:
        """Applied before the block is called, so that one kernel can end the block before and begin this one."""

    @property
    def projections(self) -> Sequence[Projection]: ...

    def __call__(self, x: MatmulInput, step: StepShape) -> BlockOutput: ...
