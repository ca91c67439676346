"""Grouped-query attention over a paged KV pool."""

from collections.abc import Sequence

from torch import Tensor

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Heads, MatmulInput, Norm, Qkv
from oarlock.kernels.state import StepShape
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.kv_cache import KvCache
from oarlock.models.layers.parallel import ColumnParallel, PostNorm, RowParallel, can_join
from oarlock.models.layers.projection import Linear, Projection


class Attention:
    def __init__(
        self,
        context: RankContext,
        pool: KvCache,
        layer: int,
        heads: Heads,
        norm: Norm,
        inputs: Sequence[Linear],
        output: Linear,
        post_norm: PostNorm,
    ) -> None:
        """`inputs` are Q, then K and V as far as the layer has them."""
        self._context = context
        self._pool = pool
        self._heads = heads
        self._kv_layer = layer if heads.spec.kv_layer is None else heads.spec.kv_layer
        self._widths = [len(part.rows) for part in inputs]
        groups = [inputs] if can_join(inputs) else [[part] for part in inputs]
        self._inputs = ColumnParallel(context, [Projection(context, group) for group in groups])
        self._output = RowParallel(context, Projection(context, [output]), post_norm)
        self._mixed_width = len(output.columns)
        self.norm = self._inputs.fed_by(norm)
        self.projections = [*self._inputs.projections, self._output.projection]
        context.reserve(Region.MIXED, self._mixed_width)
        context.ops.reserve_attention(heads)
        if self._kv_layer == layer:
            pool.add_layer(layer, heads)

    def __call__(self, x: MatmulInput, residual: Tensor, next_norm: Norm | None, step: StepShape) -> MatmulInput:
        queries, *kv = self._inputs(x, step).split_with_sizes(self._widths, dim=1)
        qkv = Qkv(queries, kv[0], kv[-1]) if kv else Qkv(queries)
        mixed = self._context.scratch(Region.MIXED, step.tokens, self._mixed_width)
        pages, inverse_perm = self._pool.layers[self._kv_layer], self._output.projection.matrix.inverse_perm
        x = self._context.ops.attend(qkv, self._heads, pages, step, inverse_perm, mixed)
        return self._output(x, residual, next_norm, step)
