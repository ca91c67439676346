"""o_proj(softmax(q k^T * scale) v), with grouped queries over a paged KV cache."""

import torch
from torch import Tensor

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
        if spec.norms_across_heads and q_gain is not None and k_gain is not None:
            q_gain, k_gain = q_gain.view(-1, spec.key_dim), k_gain.view(-1, spec.key_dim)
            context.buffers.reserve(Region.HEAD_SQUARES, torch.float32, context.limits.tokens, 2)
        angles, sinks = loader.rope_angles(spec.rope), loader.vector("sinks") if spec.sinks else None
        shard, eps = spec.heads(context.shard), loader.model.norm_eps
        self._kv_cache = loader.kv_cache
        self._kv_layer = loader.layer if spec.kv_layer is None else spec.kv_layer
        extras = sinks, spec.output_gate, spec.query_growth, loader.kv_scales(self._kv_layer, spec.module)
        self._heads = Heads(spec, shard, angles, eps, q_gain, k_gain, *extras)
        context.reserve(Region.MIXED, self._width)
        context.ops.reserve_attention(self._heads)

    def __call__(self, x: MatmulInput, step: StepShape) -> BlockOutput:
        qkv = self._project(x, step)
        pages, inverse_perm = self._kv_cache.layers[self._kv_layer], self._o_proj.projection.matrix.inverse_perm
        out = self._context.scratch(Region.MIXED, step.tokens, self._width)
        return self._o_proj(self._context.ops.attend(qkv, self._heads, pages, step, inverse_perm, out), step)

    def append(self, x: MatmulInput, step: StepShape) -> None:
        """Where only the keys and values are wanted."""
        self._context.ops.append_kv(self._project(x, step), self._heads, self._kv_cache.layers[self._kv_layer])

    def _project(self, x: MatmulInput, step: StepShape) -> Qkv:
        q, *kv = self._qkv_proj(x, step).split_with_sizes(self._qkv_widths, dim=1)
        qkv = Qkv(q, kv[0], kv[-1]) if kv else Qkv(q)
        if self._heads.spec.norms_across_heads:
            qkv = qkv._replace(mean_squares=self._mean_squares(q, kv[0]))
        return qkv

    def _mean_squares(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Over all ranks. A KV head that several hold is counted by the first."""
        context, spec = self._context, self._heads.spec
        out = context.buffers.view(Region.HEAD_SQUARES, torch.float32, len(queries), 2)
        counted = keys[:, spec.key_dim if self._heads.shard.skew else 0 :]
        context.ops.mean_squares(queries, counted, (spec.query_heads * spec.key_dim, spec.kv_heads * spec.key_dim), out)
        context.collectives.all_reduce(out)
        return out
