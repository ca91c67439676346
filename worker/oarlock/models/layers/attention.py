"""o_proj(softmax(q k^T * scale) v), with grouped queries over a paged KV cache."""

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Heads, MatmulInput, Qkv
from oarlock.kernels.state import StepShape
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.parallel import ColumnParallel, RowParallel
from oarlock.models.layers.residual import BlockOutput


class Attention:
    def __init__(self, spec: AttentionSpec, loader: Loader) -> None:
        self._context = context = loader.context
        qkv, output = [loader.linear(role) for role in spec.projected], loader.linear("o")
        self._qkv_proj, self._o_proj = ColumnParallel.of(context, qkv), RowParallel(context, output)
        self._qkv_widths, self._width = [len(part.rows) for part in qkv], len(output.columns)
        self.norm = self._qkv_proj.sole_reader_of(loader.input_norm())
        self.projections = [*self._qkv_proj.projections, self._o_proj.projection]

        q_gain, k_gain = (loader.norm(role).gain if role in loader.vectors else None for role in ("q_norm", "k_norm"))
        angles = loader.rope_angles(spec.rope)
        self._heads = Heads(spec, spec.heads(context.shard), angles, loader.model.norm_eps, q_gain, k_gain)
        self._kv_cache = loader.kv_cache
        self._kv_layer = loader.layer if spec.kv_layer is None else spec.kv_layer
        context.reserve(Region.MIXED, self._width)
        context.ops.reserve_attention(self._heads)

    def __call__(self, x: MatmulInput, step: StepShape) -> BlockOutput:
        q, *kv = self._qkv_proj(x, step).split_with_sizes(self._qkv_widths, dim=1)
        qkv = Qkv(q, kv[0], kv[-1]) if kv else Qkv(q)
        pages, inverse_perm = self._kv_cache.layers[self._kv_layer], self._o_proj.projection.matrix.inverse_perm
        out = self._context.scratch(Region.MIXED, step.tokens, self._width)
        return self._o_proj(self._context.ops.attend(qkv, self._heads, pages, step, inverse_perm, out), step)
