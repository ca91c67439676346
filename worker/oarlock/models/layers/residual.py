"""What lies between two blocks: the all-reduce, the addition to the residual, and the next block's norm."""

from typing import NamedTuple

from torch import Tensor

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Activations, ExpertCall, Matmul, MatmulInput, Norm, ResidualUpdate
from oarlock.kernels.state import StepShape
from oarlock.models.layers.context import RankContext


class InputNorm(NamedTuple):
    """The norm of a block's input. Unless the block allows more, it gets finished values in their natural order."""

    norm: Norm | None
    deferrable: bool = False  # Only matmuls read the input, so they may be left the norm's division.


class PostNorm(NamedTuple):
    """How a block's output joins the residual; see ResidualUpdate."""

    norm: Norm | None = None
    scale: float = 1.0


class PendingMatmul(NamedTuple):
    """A block's last matmul, not yet launched, so that its epilogue can add and norm."""

    x: MatmulInput
    matmul: Matmul


class Branches(NamedTuple):
    """Outputs that are each summed over the ranks and normed, and then added."""

    values: Tensor  # [branches, tokens, hidden]
    norm: Norm


# This rank's term of the sum over ranks. A tensor is [tokens, hidden].
BlockOutput = PendingMatmul | ExpertCall | Branches | Tensor


def plain_values(x: MatmulInput) -> Tensor:
    """How anything but a matmul reads a block's input."""
    if not isinstance(x, Activations) or x.ordered:
        raise TypeError("this input's norm was deferred or permuted, so only a matmul can read it")
    return x.values


class ReduceAddNorm:
    def __init__(self, context: RankContext, replicated: bool, post_norm: PostNorm, next_norm: InputNorm) -> None:
        self._context = context
        self._post_norm = post_norm
        self._norm = next_norm.norm
        self._reduced = context.shard.ranks > 1 and not replicated
        self._fusable = next_norm.deferrable and not self._reduced and post_norm.norm is None and post_norm.scale == 1

    def __call__(self, output: BlockOutput, residual: Tensor, step: StepShape) -> MatmulInput:
        """Updates the residual, and returns the next block's input."""
        context, ops = self._context, self._context.ops
        normed = context.scratch(Region.NORMED, *(self._norm.gain.shape[:-1] if self._norm else ()), *residual.shape)
        if isinstance(output, Branches):
            context.collectives.all_reduce(output.values)
            update = ResidualUpdate(output.values, *self._post_norm, exchanged=self._reduced, branch_norm=output.norm)
            return ops.add_norm(residual, update, self._norm, normed)
        if isinstance(output, Tensor):
            delta = output
        elif self._fusable and self._norm:
            if isinstance(output, ExpertCall):
                return ops.experts_add_norm(output, residual, self._norm, normed)
            return ops.matmul_add_norm(output.x, output.matmul, residual, self._norm, normed)
        else:
            delta = context.scratch(Region.DELTA, *residual.shape)
            if isinstance(output, ExpertCall):
                ops.experts(output, delta)
            else:
                ops.matmul(output.x, output.matmul, delta)
        by_peers = self._reduced and step.tokens <= ops.peer_tokens
        if by_library := self._reduced and not by_peers:
            context.collectives.all_reduce(delta)
        post_norm, scale = self._post_norm
        update = ResidualUpdate(delta, post_norm, scale, exchanged=by_library, partial=by_peers)
        return ops.add_norm(residual, update, self._norm, normed)
