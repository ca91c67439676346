"""down_proj(activation(gate_proj(x)) * up_proj(x))"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import VEC8, Activations, MatmulInput
from oarlock.kernels.state import StepShape
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.linear import Linear, can_fuse
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.parallel import ColumnParallel, RowParallel
from oarlock.models.layers.projection import Projection
from oarlock.models.layers.residual import PendingMatmul


class Mlp:
    def __init__(self, spec: MlpSpec, loader: Loader) -> None:
        self._context = context = loader.context
        gate, up, down = (loader.linear(role) for role in ("gate", "up", "down"))
        order = _intermediate_order(down, context.buffers.device)
        self._activation, self._width = spec.activation, len(order)
        self._gate_up_proj = _gate_up(context, gate, up, order)
        self._down_proj = RowParallel(context, down, sorted_input=True)
        self.norm = self._gate_up_proj.sole_reader_of(loader.input_norm())
        self.projections = [*self._gate_up_proj.projections, self._down_proj.projection]
        context.reserve(Region.MIXED, self._width)

    def __call__(self, x: MatmulInput, step: StepShape) -> PendingMatmul:
        ops, intermediate = self._context.ops, self._context.scratch(Region.MIXED, step.tokens, self._width)
        if len(self._gate_up_proj.projections) == 1:
            ops.gated_matmul(x, self._gate_up_proj.projections[0].matmul(step), self._activation, intermediate)
        else:
            gate, up = self._gate_up_proj(x, step).unflatten(1, (2, -1, VEC8)).unbind(1)
            ops.activate(gate, up, self._activation, intermediate)
        return self._down_proj(Activations(intermediate), step)


def _intermediate_order(down: Linear, device: torch.device) -> Tensor:
    """The intermediate is made in the order in which `down` stores its columns. A -1 pads it with a zero."""
    if down.column_order is not None:
        return down.column_order
    return pad(torch.arange(len(down.columns), device=device), (0, -len(down.columns) % VEC8), value=-1)


def _gate_up(context: RankContext, gate: Linear, up: Linear, order: Tensor) -> ColumnParallel:
    """One gated matrix, if their formats allow."""
    if not can_fuse([gate, up]):
        return ColumnParallel(context, [Projection(context, [part], order) for part in (gate, up)])
    return ColumnParallel(context, [Projection(context, [gate, up], gated_order(order, len(gate.rows)), gated=True)])


def gated_order(order: Tensor, gate_rows: int) -> Tensor:
    """The rows of a gated matrix, among the gate's followed by up's."""
    halves = order.view(-1, VEC8), order.where(order < 0, order + gate_rows).view(-1, VEC8)
    return torch.stack(halves, dim=1).flatten()
