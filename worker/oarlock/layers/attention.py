"""Grouped-query attention over a paged KV pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock.core.plan import PAGE_TOKENS
from oarlock.core.spec import RopeSpec
from oarlock.kernels.backend import Activations, Heads, KvPages, Matrix, Norm, Qkv
from oarlock.kernels.buffers import Region
from oarlock.kernels.state import DenseBatch, StepShape
from oarlock.layers.context import RankContext
from oarlock.layers.linear import ColumnParallel, Linear, RowParallel


def rope_angles(rope: RopeSpec, positions: int, device: torch.device) -> Tensor:
    """The angles are rounded to float32, as they were when the models were trained."""
    frequencies = torch.tensor(rope.frequencies, device=device)
    angles = torch.arange(positions, device=device)[:, None] * frequencies
    table = torch.tensor([1.0, 0.0], device=device).repeat(positions, rope.pairing_dim // 2, 1)
    table[:, : len(frequencies)] = torch.stack((angles.cos(), angles.sin()), dim=-1) * rope.magnitude
    return table


class Attention:
    def __init__(self, context: RankContext, heads: Heads, qkv: Sequence[Linear], output: Linear) -> None:
        self._context = context
        self._heads = heads
        self._qkv = ColumnParallel(context, qkv)
        self._output = RowParallel(context, output)

    @property
    def matrices(self) -> list[Matrix]:
        return [*self._qkv.matrices, self._output.matrix]

    @property
    def token_bytes(self) -> int:
        """What one position takes in the KV pool."""
        spec = self._heads.spec
        return len(self._heads.shard.kv) * (spec.key_dim + spec.value_dim) * self._context.backend.dtype.itemsize

    def allocate_pages(self, pages: int) -> KvPages:
        spec, shape = self._heads.spec, (len(self._heads.shard.kv), pages * PAGE_TOKENS)
        dtype, device = self._context.backend.dtype, self._context.buffers.device
        return KvPages(
            *(torch.empty(*shape, dim, dtype=dtype, device=device) for dim in (spec.key_dim, spec.value_dim))
        )

    def __call__(
        self, x: Activations, residual: Tensor, next_norm: Norm, step: StepShape, pages: KvPages
    ) -> Activations:
        backend, heads = self._context.backend, self._heads
        qkv = Qkv(*self._qkv(x))
        mixed = self._context.scratch(Region.MIXED, step.tokens, len(heads.shard.queries), heads.spec.value_dim)
        if not step.single_tokens:
            backend.prepare_qkv(qkv, heads, pages)
        if step.paged_tokens:
            backend.paged_attention(qkv, heads, pages, step.single_tokens, mixed[: step.paged_tokens].flatten(1))
        for batch in step.dense:
            queries = qkv.queries[batch.tokens].unflatten(1, (-1, heads.spec.key_dim))
            self._attend_densely(queries, pages, batch, mixed[batch.tokens])
        return self._output(mixed.flatten(1), residual, next_norm)

    def _attend_densely(self, queries: Tensor, pages: KvPages, batch: DenseBatch, out: Tensor) -> None:
        most_heads = len(pages.keys)
        if batch.gathered_pages is not None:
            head_bytes = len(batch.gathered_pages) * PAGE_TOKENS * self.token_bytes // len(pages.keys)
            most_heads = self._context.buffers.size(Region.WORKSPACE) // head_bytes
        for query_heads, kv_heads in self._heads.shard.even_runs(most_heads):
            kv = KvPages(pages.keys[kv_heads], pages.values[kv_heads])
            if batch.gathered_pages is not None:
                kv = self._gather(kv, batch.gathered_pages)
            self._context.backend.dense_attention(
                queries[:, query_heads], kv, batch, self._heads.spec.scale, out[:, query_heads]
            )

    def _gather(self, pool: KvPages, pages: Tensor) -> KvPages:
        heads = len(pool.keys)
        sizes = [heads * len(pages) * PAGE_TOKENS * part.shape[2] for part in pool]
        copies = self._context.scratch(Region.WORKSPACE, sum(sizes)).split_with_sizes(sizes)
        for part, copy in zip(pool, copies, strict=True):
            by_page = part.view(heads, -1, PAGE_TOKENS * part.shape[2])
            torch.index_select(by_page, 1, pages, out=copy.view(heads, len(pages), -1))
        return KvPages(*(copy.view(heads, len(pages) * PAGE_TOKENS, -1) for copy in copies))
