"""The embedding and the head, each split between ranks by token id."""

import torch
from torch import Tensor

from oarlock.core.arithmetic import round_up
from oarlock.core.sharding import Shard
from oarlock.formats.dense import DenseWeight
from oarlock.formats.weight import Weight
from oarlock.kernels.backend import PIECE, Activations
from oarlock.kernels.buffers import Region
from oarlock.layers.context import RankContext


class Vocabulary:
    def __init__(self, context: RankContext, size: int, embedding: Weight, head: Weight | None) -> None:
        """Without a `head`, the embedding serves as one."""
        backend, shard = context.backend, context.shard
        self._context = context
        self._size = size
        self._parts = [Shard(rank, shard.ranks).width(size) for rank in range(shard.ranks)]
        self._stride = round_up(shard.widest(size), PIECE)
        self.embedding = backend.pack(DenseWeight(embedding.dequantize(backend.dtype)), None)
        self.head = self.embedding if head is None else backend.pack(head, None)

    def embed(self, token_ids: Tensor, out: Tensor) -> None:
        context = self._context
        table = self.embedding.data[: self.embedding.rows]
        context.backend.gather_rows(table, token_ids, self._parts[context.shard.rank].start, out)
        context.collectives.all_reduce(out)

    def logits(self, x: Activations) -> Tensor:
        """The whole vocabulary's, in float32, with the same bits on every rank."""
        context, rows = self._context, len(x.values)
        ours = context.buffers.view(Region.PROJECTED, torch.float32, rows, self._stride)
        context.product(x, self.head, ours[:, : self.head.rows])
        if context.shard.ranks == 1:
            return ours[:, : self._size]
        gathered = context.buffers.view(Region.WORKSPACE, torch.float32, len(self._parts), rows, self._stride)
        context.collectives.all_gather(ours, gathered)
        whole = context.buffers.view(Region.PROJECTED, torch.float32, rows, round_up(self._size, PIECE))
        for ids, part in zip(self._parts, gathered, strict=True):
            whole[:, ids.start : ids.stop] = part[:, : len(ids)]
        return whole[:, : self._size]
