"""The embedding and the head, each split between ranks by token id."""

import torch
from torch import Tensor

from oarlock.core.arithmetic import round_up
from oarlock.core.sharding import Shard
from oarlock.formats.dense import DenseWeight
from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import PIECE, Activations, Matrix
from oarlock.kernels.state import StepShape
from oarlock.layers.context import RankContext
from oarlock.layers.projection import Linear, Projection


class Embedding:
    def __init__(self, context: RankContext, linear: Linear, scale: float, tied: Matrix | None = None) -> None:
        """`tied` is the same weight, already packed for the head."""
        backend, weight = context.backend, linear.weight
        self._context = context
        self._first_id = linear.rows.start
        self._scale = torch.tensor(scale, dtype=backend.dtype).item()  # Rounded, as it was in training.
        if linear.column_order is not None:
            weight, tied = DenseWeight(weight.dequantize(backend.dtype)), None
        self.table = tied or backend.pack(weight, None, tokens=0)

    def __call__(self, out: Tensor) -> None:
        self._context.backend.embed(self.table, self._first_id, self._scale, out)
        self._context.collectives.all_reduce(out)


class Head:
    def __init__(self, context: RankContext, linear: Linear, size: int) -> None:
        shard, rows = context.shard, context.limits.logits
        self._context = context
        self._size = size
        self._parts = [Shard(rank, shard.ranks).width(size) for rank in range(shard.ranks)]
        self._stride = round_up(shard.widest(size), PIECE)
        self.projection = Projection(context, [linear], adaptable=False, tokens=rows)
        for region in (Region.PROJECTED, Region.WORKSPACE):
            context.buffers.reserve(region, torch.float32, shard.ranks, rows, self._stride)
        context.backend.expect_sampling(size)

    def __call__(self, x: Activations, step: StepShape) -> Tensor:
        """The whole vocabulary's logits, in float32, with the same bits on every rank."""
        context, rows = self._context, step.tokens
        ours = context.buffers.view(Region.PROJECTED, torch.float32, rows, self._stride)
        self.projection(x, step, ours[:, : self.projection.matrix.rows])
        if context.shard.ranks == 1:
            return ours[:, : self._size]
        gathered = context.buffers.view(Region.WORKSPACE, torch.float32, len(self._parts), rows, self._stride)
        context.collectives.all_gather(ours, gathered)
        whole = context.buffers.view(Region.PROJECTED, torch.float32, rows, round_up(self._size, PIECE))
        for ids, part in zip(self._parts, gathered, strict=True):
            whole[:, ids.start : ids.stop] = part[:, : len(ids)]
        return whole[:, : self._size]
