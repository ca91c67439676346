"""The gated MLP."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import VEC8, Activations, MatmulInput, Norm
from oarlock.kernels.state import StepShape
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.parallel import ColumnParallel, PostNorm, RowParallel, can_join
from oarlock.models.layers.projection import Linear, Projection
from oarlock.models.spec import Activation


class Mlp:
    def __init__(
        self,
        context: RankContext,
        activation: Activation,
        norm: Norm,
        gate: Linear,
        up: Linear,
        down: Linear,
        post_norm: PostNorm,
    ) -> None:
        self._context = context
        self._activation = activation
        # The intermediate is made in the order in which `down` stores it, and padded with zeros.
        width, order = len(down.columns), down.column_order
        if order is None:
            order = pad(torch.arange(width, device=context.buffers.device), (0, -width % VEC8), value=-1)
        self._width = len(order)
        if can_join([gate, up]):
            halves = (order.view(-1, VEC8), order.where(order < 0, order + width).view(-1, VEC8))
            projections = [Projection(context, [gate, up], torch.stack(halves, dim=1).flatten())]
        else:
            projections = [Projection(context, [part], order) for part in (gate, up)]
        self._inputs = ColumnParallel(context, projections)
        self._down = RowParallel(context, Projection(context, [down], sorted_input=True), post_norm)
        self.norm = self._inputs.fed_by(norm)
        self.projections = [*projections, self._down.projection]
        context.reserve(Region.MIXED, self._width)

    def __call__(self, x: MatmulInput, residual: Tensor, next_norm: Norm | None, step: StepShape) -> MatmulInput:
        backend, mixed = self._context.backend, self._context.scratch(Region.MIXED, step.tokens, self._width)
        if len(self._inputs.projections) == 1:
            backend.ops.gated_matmul(x, self._inputs.projections[0].matmul(step), self._activation, mixed)
        else:
            gate, up = self._inputs(x, step).unflatten(1, (2, -1, VEC8)).unbind(1)
            backend.ops.activate(gate, up, self._activation, mixed)
        return self._down(Activations(mixed), residual, next_norm, step)
