"""The gated MLP."""

from collections.abc import Callable

import torch
from torch import Tensor

from oarlock.core.arithmetic import round_up
from oarlock.core.spec import MlpSpec
from oarlock.kernels.backend import PIECE, Activations, Matrix, Norm
from oarlock.kernels.buffers import Region
from oarlock.layers.context import RankContext
from oarlock.layers.linear import ColumnParallel, Linear, RowParallel, can_join, joined


def _map_rows(linear: Linear, change: Callable[[Tensor], Tensor]) -> Linear:
    return Linear(linear.weight.map_rows(change), None if linear.bias is None else change(linear.bias))


def _whole_pieces(rows: Tensor) -> Tensor:
    """Added rows are zero, and so are the intermediate's columns that they make."""
    return torch.cat((rows, rows.new_zeros(-len(rows) % PIECE, *rows.shape[1:])))


def _interleaved(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (2, -1, PIECE)).transpose(0, 1).flatten(0, 2)


class Mlp:
    def __init__(self, context: RankContext, spec: MlpSpec, gate: Linear, up: Linear, down: Linear) -> None:
        self._context = context
        self._spec = spec
        self._width = round_up(gate.weight.shape[0], PIECE)
        self._gate_up: Matrix | ColumnParallel
        parts = [_map_rows(part, _whole_pieces) for part in (gate, up)]
        if can_join(parts):
            both = _map_rows(joined(parts), _interleaved)
            self._gate_up = context.backend.pack(both.weight, both.bias)
        else:
            self._gate_up = ColumnParallel(context, parts)
        self._down = RowParallel(context, down)

    @property
    def matrices(self) -> list[Matrix]:
        return [*([self._gate_up] if isinstance(self._gate_up, Matrix) else self._gate_up.matrices), self._down.matrix]

    def __call__(self, x: Activations, residual: Tensor, next_norm: Norm) -> Activations:
        context, activation = self._context, self._spec.activation
        mixed = context.scratch(Region.MIXED, len(residual), self._width)
        if isinstance(self._gate_up, Matrix):
            kernel = context.kernel_for(self._gate_up, len(residual))
            context.backend.gated_product(x, self._gate_up, kernel, activation, mixed)
        else:
            gate, up = (part.unflatten(1, (-1, PIECE)) for part in self._gate_up(x))
            context.backend.activate(gate, up, activation, mixed)
        return self._down(mixed, residual, next_norm)
