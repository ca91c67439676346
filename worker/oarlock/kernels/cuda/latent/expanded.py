"""Expands the contexts of a prompt's chunks, which takes fewer operations, and gives them to ordinary attention."""

from torch import Tensor

from oarlock.core.cache import PAGE_TOKENS
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.attention.paged import PagedAttention
from oarlock.kernels.cuda.latent.arguments import latent_defines, pages_argument
from oarlock.kernels.cuda.latent.work import EXPANDED_TILE, LatentWork
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import Heads, KvPages, LatentHeads, Matrix
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.sharding import HeadShard


class ExpandedAttention:
    def __init__(self, launcher: Launcher, buffers: Buffers, attention: PagedAttention, work: LatentWork) -> None:
        self._launcher, self._buffers, self._attention, self._work = launcher, buffers, attention, work
        self._rows = work.most_tiles * EXPANDED_TILE  # Of each head.

    def reserve(self, heads: LatentHeads) -> None:
        ordinary = _ordinary(heads)
        width = ordinary.spec.key_dim + ordinary.spec.value_dim
        self._buffers.reserve(Region.EXPANDED, self._launcher.dtype, heads.count, self._rows, width)
        self._attention.reserve(ordinary)

    def attend(self, queries: Tensor, heads: LatentHeads, kv_b: Matrix, pages: KvPages, out: Tensor) -> None:
        launcher, ordinary = self._launcher, _ordinary(heads)
        sizes = [heads.count * self._rows * dim for dim in (ordinary.spec.key_dim, ordinary.spec.value_dim)]
        keys, values = (
            part.view(heads.count, self._rows // PAGE_TOKENS, PAGE_TOKENS, -1)
            for part in self._buffers.view(Region.EXPANDED, launcher.dtype, sum(sizes)).split_with_sizes(sizes)
        )
        launcher.launch(
            "expand_latents",
            latent_defines(heads, pages),
            (launcher.gpu.sms, 1),
            256,
            shared_bytes=launcher.gpu.shared_bytes,
            weights=launcher.tma_matrix(kv_b.data, 128),
            pages=pages_argument(pages),
            work=self._work.argument,
            keys=keys,
            values=values,
            heads=heads.count,
            head_rows=self._rows,
        )
        self._attention.attend_chunks(queries, ordinary, KvPages(keys, values, self._work.expanded_table), out)


def _ordinary(heads: LatentHeads) -> Heads:
    own, count = heads.spec, heads.count
    spec = AttentionSpec(count, count, own.rope_dim + own.nope_dim, own.value_dim, own.scale, own.rope)
    return Heads(spec, HeadShard(range(count), 1), heads.angles)
