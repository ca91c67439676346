"""o_proj(softmax(q k^T * scale) v), where kv_b_proj makes the keys and values from cached latents."""

from dataclasses import replace

import torch
from torch import Tensor

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Activations, LatentHeads, MatmulInput
from oarlock.kernels.state import StepShape
from oarlock.models.blocks.latent import LatentAttentionSpec
from oarlock.models.layers.linear import can_fuse
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.parallel import ColumnParallel, RowParallel
from oarlock.models.layers.projection import Projection
from oarlock.models.layers.residual import BlockOutput
from oarlock.weights.formats.dense import DenseWeight


class LatentAttention:
    def __init__(self, spec: LatentAttentionSpec, loader: Loader) -> None:
        self._context = context = loader.context
        count, device = len(context.shard.share(spec.heads)), context.buffers.device
        query_order, kv_order = _query_order(spec, count, device), _kv_order(spec, device)
        first, kv_a = loader.linear("q_a" if spec.query_rank else "q"), loader.linear("kv_a")
        first_order = torch.arange(spec.query_rank, device=device) if spec.query_rank else query_order
        if can_fuse([first, kv_a]) and (first.bias is None) == (kv_a.bias is None):
            compress = [Projection(context, [first, kv_a], torch.cat((first_order, kv_order + len(first_order))))]
        else:
            compress = [Projection(context, [first], first_order), Projection(context, [kv_a], kv_order)]
        self._compress = ColumnParallel(context, compress)
        self._q_b = (
            ColumnParallel(context, [Projection(context, [loader.linear("q")], query_order)])
            if spec.query_rank
            else None
        )
        # Half of it is used transposed, which no packed format allows.
        kv_b = loader.linear("kv_b")
        self.kv_b = Projection(
            context, [replace(kv_b, weight=DenseWeight(kv_b.weight.dequantize(context.ops.dtype)), exact=True)]
        )
        self._o_proj = RowParallel(context, loader.linear("o"))
        self.norm = self._compress.sole_reader_of(loader.input_norm())
        self.projections = [
            *compress,
            *(self._q_b.projections if self._q_b else ()),
            self.kv_b,
            self._o_proj.projection,
        ]

        gains = (loader.norm(role).gain for role in ("kv_a_layernorm", "q_a_layernorm") if role in loader.vectors)
        self._heads = LatentHeads(spec, count, loader.rope_angles(spec.rope), *gains)
        self._kv_cache, self._layer = loader.kv_cache, loader.layer
        context.reserve(Region.MIXED, max(count * spec.value_dim, spec.query_rank or 0))
        longest = context.limits.max_context
        context.ops.reserve_latent(self._heads, min(longest, context.settings.kv_tokens or longest))

    def append(self, x: MatmulInput, step: StepShape) -> None:
        """Where only the latents are wanted."""
        self._append(x, step)

    def __call__(self, x: MatmulInput, step: StepShape) -> BlockOutput:
        context, heads, spec, pages = self._context, self._heads, self._heads.spec, self._kv_cache.layers[self._layer]
        queries = self._append(x, step)
        if self._q_b:
            queries = self._q_b(Activations(queries), step)
        out = context.scratch(Region.MIXED, step.tokens, heads.count * spec.value_dim)
        context.ops.attend_latent(queries, heads, self.kv_b.matmul(step), pages, step, out)
        return self._o_proj(Activations(out), step)

    def _append(self, x: MatmulInput, step: StepShape) -> Tensor:
        """Returns the queries, or their normed compression."""
        context, heads, spec, pages = self._context, self._heads, self._heads.spec, self._kv_cache.layers[self._layer]
        compressed = self._compress(x, step)
        normed = context.scratch(Region.MIXED, step.tokens, spec.query_rank) if spec.query_rank else None
        context.ops.append_latent(compressed, heads, pages, normed)
        return compressed[:, : -spec.latent_dim - spec.rope_dim] if normed is None else normed


def _rotary_order(spec: LatentAttentionSpec, device: torch.device) -> Tensor:
    """Queries and keys are reordered alike, which changes no score."""
    order = torch.arange(spec.rope_dim, device=device)
    return order.view(-1, 2).T.flatten() if spec.interleaved else order


def _query_order(spec: LatentAttentionSpec, heads: int, device: torch.device) -> Tensor:
    within = torch.cat((spec.nope_dim + _rotary_order(spec, device), torch.arange(spec.nope_dim, device=device)))
    return (torch.arange(heads, device=device)[:, None] * len(within) + within).flatten()


def _kv_order(spec: LatentAttentionSpec, device: torch.device) -> Tensor:
    return torch.cat((torch.arange(spec.latent_dim, device=device), spec.latent_dim + _rotary_order(spec, device)))
