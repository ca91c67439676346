"""Projections that are split between ranks by their outputs or by their inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import MatmulInput, Norm, ResidualUpdate
from oarlock.kernels.state import StepShape
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.projection import Linear, Projection
from oarlock.weights.formats.weight import same_format


def can_join(parts: Sequence[Linear]) -> bool:
    return same_format([part.weight for part in parts])


class ColumnParallel:
    """Projections of one input, with their outputs side by side."""

    def __init__(self, context: RankContext, projections: Sequence[Projection]) -> None:
        self._context = context
        self.projections = projections
        self._widths = [projection.matrix.rows for projection in projections]
        context.reserve(Region.PROJECTED, sum(self._widths))

    def fed_by(self, norm: Norm) -> Norm:
        """A norm that writes its result in the order that a lone act-order weight wants."""
        return (
            replace(norm, inverse_perm=self.projections[0].matrix.inverse_perm) if len(self.projections) == 1 else norm
        )

    def __call__(self, x: MatmulInput, step: StepShape) -> Tensor:
        out = self._context.scratch(Region.PROJECTED, step.tokens, sum(self._widths))
        for projection, part in zip(self.projections, out.split_with_sizes(self._widths, dim=1), strict=True):
            projection(x, step, part)
        return out


@dataclass(frozen=True, slots=True)
class PostNorm:
    """How a block's output joins the residual; see Change."""

    norm: Norm | None = None
    scale: float = 1.0


class RowParallel:
    """A block's last projection: summed over the ranks, added to the residual, and normed for the next block."""

    def __init__(self, context: RankContext, projection: Projection, post_norm: PostNorm, split: bool = True) -> None:
        """Unless it is `split`, every rank has all of the projection."""
        self._context = context
        self.projection = projection
        self._post_norm = post_norm
        self._summed = split and context.shard.ranks > 1
        self._plain = not self._summed and post_norm.norm is None and post_norm.scale == 1

    def __call__(self, x: MatmulInput, residual: Tensor, norm: Norm | None, step: StepShape) -> MatmulInput:
        context = self._context
        normed = context.scratch(Region.NORMED, *residual.shape)
        if self._plain and norm:
            return context.ops.matmul_add_norm(x, self.projection.matmul(step), residual, norm, normed)
        delta = context.scratch(Region.DELTA, *residual.shape)
        self.projection(x, step, delta)
        by_peers = self._summed and step.tokens <= context.ops.peer_tokens
        if by_library := self._summed and not by_peers:
            context.collectives.all_reduce(delta)
        update = ResidualUpdate(
            delta, self._post_norm.norm, self._post_norm.scale, exchanged=by_library, partial=by_peers
        )
        return context.ops.add_norm(residual, update, norm, normed)
