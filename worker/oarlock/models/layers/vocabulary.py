"""The embedding and the LM head, each split between ranks by token id."""

import copy

import torch
from torch import Tensor

from oarlock.core.arithmetic import round_up
from oarlock.core.errors import CheckpointError
from oarlock.core.plan import MAX_VERIFY_SEGMENTS
from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import VEC8, MatmulInput, Matrix
from oarlock.kernels.state import LogitsShard, Masks, StepShape
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.linear import Linear
from oarlock.models.layers.projection import Projection
from oarlock.models.sharding import Shard
from oarlock.weights.formats.dense import DenseWeight

_ABSENT_LOGIT = -1e6  # The sampler takes a row with an infinity for a fault.


class Embedding:
    def __init__(self, context: RankContext, linear: Linear, scale: float, tied: Matrix | None = None) -> None:
        """`tied` is the same weight, already packed for the head."""
        backend, weight = context.backend, linear.weight
        self._context = context
        self._first_id = linear.rows.start
        self._scale = torch.tensor(scale, dtype=backend.ops.dtype).item()  # Rounded, as it was in training.
        if linear.column_order is not None:
            weight, tied = DenseWeight(weight.dequantize(backend.ops.dtype)), None
        self.table = tied or backend.ops.pack(weight, None, tokens=0)

    def unscaled(self) -> "Embedding":
        """It shares the table."""
        other = copy.copy(self)
        other._scale = 1.0
        return other

    def __call__(self, out: Tensor) -> None:
        self._context.ops.embed(self.table, self._first_id, self._scale, out)
        self._context.collectives.all_reduce(out)


class Head:
    def __init__(self, context: RankContext, linear: Linear, size: int, softcap: float | None) -> None:
        shard, rows = context.shard, context.limits.logits
        self._context = context
        self._size = size
        self._softcap = softcap
        self._parts = [Shard(rank, shard.ranks).width(size) for rank in range(shard.ranks)]
        self._stride = round_up(shard.widest(size), VEC8)
        # At 4 bits, the head alone would cause a third of a self-draft's rejected tokens.
        self.projection = Projection(context, [linear], max_tokens=rows, draft_format="fp8")
        for region in (Region.PROJECTED, Region.WORKSPACE):
            context.buffers.reserve(region, torch.float32, shard.ranks, rows, self._stride)
        context.backend.sampler.reserve(size, shard.ranks)

    def __call__(self, x: MatmulInput, step: StepShape, token_limit: int) -> None:
        """Samples. Every rank draws the same tokens."""
        context, backend = self._context, self._context.backend
        ours = context.buffers.view(Region.PROJECTED, torch.float32, step.tokens, self._stride)
        ids = self._parts[context.shard.rank]
        self.projection(x, step, ours[:, : len(ids)])
        logits, softcap = ours[:, : len(ids)], self._softcap
        if context.shard.ranks == 1:
            backend.sampler.sample(logits, token_limit, softcap, step.purpose)
            return
        shard = LogitsShard(logits, ids.start, context.shard.ranks, context.collectives.all_gather)
        backend.sampler.sample_shard(shard, token_limit, softcap, step.purpose)  # It also sees if the ranks disagree.
        if step.whole_logits:
            backend.sampler.sample(self._join(self._gather(ours))[:, : self._size], token_limit, None, step.purpose)

    def resample(self, masks: Masks, token_limit: int) -> None:
        """Draws again from the last step's whole logits. Only rank 0 has the masks, so the others take its tokens."""
        context, backend, rows = self._context, self._context.backend, len(masks.indices)
        if context.shard.rank == 0:
            backend.sampler.resample(self._whole(rows)[:, : self._size], token_limit, masks)
        context.collectives.broadcast(backend.state.results[:rows])
        if context.shard.rank > 0:
            backend.sampler.sync_tokens(rows)

    def _whole(self, rows: int) -> Tensor:
        stride = self._stride if len(self._parts) == 1 else round_up(self._size, VEC8)
        return self._context.buffers.view(Region.PROJECTED, torch.float32, rows, stride)

    def _gather(self, ours: Tensor) -> Tensor:
        gathered = self._context.buffers.view(Region.WORKSPACE, torch.float32, len(self._parts), *ours.shape)
        self._context.collectives.all_gather(ours, gathered)
        return gathered

    def _join(self, gathered: Tensor) -> Tensor:
        whole = self._whole(gathered.shape[1])
        for ids, part in zip(self._parts, gathered, strict=True):
            whole[:, ids.start : ids.stop] = part[:, : len(ids)]
        return whole


class ReducedHead:
    """A draft's LM head over some of the tokens. It is small, so every rank has it whole and draws for itself."""

    def __init__(self, context: RankContext, linear: Linear, ids: Tensor, size: int) -> None:
        """Its rows stand for these ids of a vocabulary of `size`."""
        count, rows = len(ids), min(context.limits.slots, MAX_VERIFY_SEGMENTS)
        if not ids.is_meta and not 0 <= ids.min() <= ids.max() < size:
            raise CheckpointError(f"--draft: d2t leads to an id outside the vocabulary of {size}")
        self._context, self._size = context, size
        self.projection = Projection(context, [linear], max_tokens=rows)
        self._logits = torch.full((rows, round_up(count, VEC8) + VEC8), _ABSENT_LOGIT, device=ids.device)
        self._columns = ids.new_full((round_up(size, VEC8),), self._logits.shape[1] - 1)
        self._columns[ids] = torch.arange(count, device=ids.device)
        context.buffers.reserve(Region.PROJECTED, torch.float32, rows, len(self._columns))

    def __call__(self, x: MatmulInput, step: StepShape, token_limit: int) -> None:
        """The logits go to the target's ids first, on which noise, biases and penalties depend."""
        ours = self._logits[: step.tokens]
        whole = self._context.buffers.view(Region.PROJECTED, torch.float32, step.tokens, len(self._columns))
        self.projection(x, step, ours[:, : self.projection.matrix.rows])
        torch.index_select(ours, 1, self._columns, out=whole)
        self._context.backend.sampler.sample(whole[:, : self._size], token_limit, None, step.purpose)
