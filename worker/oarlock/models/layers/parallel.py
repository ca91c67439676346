"""Projections that are split between ranks by their outputs or by their inputs."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import MatmulInput
from oarlock.kernels.state import StepShape
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.linear import Linear, can_fuse
from oarlock.models.layers.projection import Projection
from oarlock.models.layers.residual import InputNorm, PendingMatmul


class ColumnParallel:
    """Projections of one input, with their outputs side by side."""

    def __init__(self, context: RankContext, projections: Sequence[Projection]) -> None:
        self._context = context
        self.projections = projections
        self._widths = [projection.matrix.rows for projection in projections]
        context.reserve(Region.PROJECTED, sum(self._widths))

    @classmethod
    def of(cls, context: RankContext, parts: Sequence[Linear]) -> "ColumnParallel":
        """In one matmul, if their formats allow."""
        groups = [parts] if can_fuse(parts) else [[part] for part in parts]
        return cls(context, [Projection(context, group) for group in groups])

    def sole_reader_of(self, input_norm: InputNorm) -> InputNorm:
        """The norm may then be deferred, and writes its result in the order that a lone act-order weight wants."""
        norm = input_norm.norm
        if norm and len(self.projections) == 1:
            norm = replace(norm, inverse_perm=self.projections[0].matrix.inverse_perm)
        return InputNorm(norm, deferrable=True)

    def __call__(self, x: MatmulInput, step: StepShape) -> Tensor:
        out = self._context.scratch(Region.PROJECTED, step.tokens, sum(self._widths))
        for projection, part in zip(self.projections, out.split_with_sizes(self._widths, dim=1), strict=True):
            projection(x, step, part)
        return out


class RowParallel:
    """A block's last projection. `ReduceAddNorm` launches it, and sums it over the ranks."""

    def __init__(self, context: RankContext, linear: Linear, sorted_input: bool = False) -> None:
        self.projection = Projection(context, [linear], sorted_input=sorted_input)

    def __call__(self, x: MatmulInput, step: StepShape) -> PendingMatmul:
        return PendingMatmul(x, self.projection.matmul(step))
