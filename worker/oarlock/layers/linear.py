"""Projections that are split between ranks by their outputs or by their inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.checkpoint.source import WeightSource
from oarlock.formats.weight import Weight, concat_rows, same_format
from oarlock.kernels.backend import VECTOR_TOKENS, Activations, Norm
from oarlock.kernels.buffers import Region
from oarlock.layers.context import RankContext


@dataclass(frozen=True, slots=True)
class Linear:
    """One rank's part of a projection, as read from the checkpoint."""

    weight: Weight
    bias: Tensor | None


def read_outputs(source: WeightSource, name: str, shape: tuple[int, int], rows: range, bias: bool) -> Linear:
    weight = source.linear(name, shape, rows, range(shape[1]))
    return Linear(weight, source.vector(f"{name}.bias", shape[0], rows) if bias else None)


def read_inputs(source: WeightSource, name: str, shape: tuple[int, int], columns: range, bias: bool) -> Linear:
    weight = source.linear(name, shape, range(shape[0]), columns)
    return Linear(weight, source.vector(f"{name}.bias", shape[0]) if bias else None)


def joined(parts: Sequence[Linear]) -> Linear:
    biases = [part.bias for part in parts if part.bias is not None]
    return Linear(concat_rows([part.weight for part in parts]), torch.cat(biases) if biases else None)


def can_join(parts: Sequence[Linear]) -> bool:
    return same_format([part.weight for part in parts])


class ColumnParallel:
    """Projections of one input, with their outputs side by side. Those of one format are a single product."""

    def __init__(self, context: RankContext, parts: Sequence[Linear]) -> None:
        self._context = context
        self._widths = [part.weight.shape[0] for part in parts]
        self.matrices = [
            context.backend.pack(p.weight, p.bias) for p in ([joined(parts)] if can_join(parts) else parts)
        ]

    def __call__(self, x: Activations) -> tuple[Tensor, ...]:
        out = self._context.scratch(Region.PROJECTED, len(x.values), sum(self._widths))
        first = 0
        for matrix in self.matrices:
            self._context.product(x, matrix, out[:, first : first + matrix.rows])
            first += matrix.rows
        return out.split_with_sizes(self._widths, dim=1)


class RowParallel:
    """A block's last projection: summed over the ranks, added to the residual, and normed for the next block."""

    def __init__(self, context: RankContext, linear: Linear) -> None:
        self._context = context
        self.matrix = context.backend.pack(linear.weight, linear.bias if context.shard.rank == 0 else None)

    def __call__(self, x: Tensor, residual: Tensor, norm: Norm) -> Activations:
        context = self._context
        normed = context.scratch(Region.NORMED, *residual.shape)
        if context.shard.ranks == 1 and len(x) <= VECTOR_TOKENS:
            return context.backend.product_add_norm(x, self.matrix, residual, norm, normed)
        delta = context.scratch(Region.DELTA, *residual.shape)
        context.product(Activations(x), self.matrix, delta)
        context.collectives.all_reduce(delta)
        context.backend.add_norm(residual, delta, norm, normed)
        return Activations(normed)
