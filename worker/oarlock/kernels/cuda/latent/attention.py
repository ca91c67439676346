"""Chooses the kernels of latent attention that a step needs."""

from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.cuda.attention.paged import PagedAttention
from oarlock.kernels.cuda.latent.absorbed import AbsorbedAttention
from oarlock.kernels.cuda.latent.arguments import latent_defines, pages_argument
from oarlock.kernels.cuda.latent.expanded import ExpandedAttention
from oarlock.kernels.cuda.latent.work import LatentWork
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import KvPages, LatentHeads, Matmul
from oarlock.kernels.state import DeviceState, StepShape


class LatentAttention:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState, ordinary: PagedAttention) -> None:
        self._launcher, self._buffers, self._state, self._ordinary = launcher, buffers, state, ordinary
        self._work: LatentWork | None = None  # A model with no latent layer plans none.

    def reserve(self, heads: LatentHeads, context: int) -> None:
        if self._work is None:
            self._work = LatentWork(self._launcher, self._buffers, self._state, context)
            self._absorbed = AbsorbedAttention(self._launcher, self._buffers, self._state, self._work)
            self._expanded = ExpandedAttention(self._launcher, self._buffers, self._ordinary, self._work)
        self._absorbed.reserve(heads)
        self._expanded.reserve(heads)

    def begin_step(self, shape: StepShape) -> None:
        if self._work:
            self._work.begin_step(shape)

    def append(self, compressed: Tensor, heads: LatentHeads, pages: KvPages, queries: Tensor | None) -> None:
        spec, tokens = heads.spec, len(compressed)
        self._launcher.launch_small(
            "append_latent",
            ceil_div(3 * tokens, 4),
            128,
            tokens,
            latent_defines(heads, pages) | {"QUERY_RANK": spec.query_rank or 0},
            pages=pages_argument(pages),
            tokens=self._state.tokens,
            compressed=compressed[:, -spec.latent_dim - spec.rope_dim :],
            queries=compressed,
            latent_gain=heads.latent_gain,
            query_gain=heads.query_gain,
            angles=heads.angles,
            normed_queries=queries,
            stride=compressed.stride(0),
            token_count=tokens,
            eps=spec.eps,
        )

    def attend(
        self, queries: Tensor, heads: LatentHeads, kv_b: Matmul, pages: KvPages, shape: StepShape, out: Tensor
    ) -> None:
        self._absorbed.attend(queries, heads, kv_b, pages, out)
        if LatentWork.expands(shape):  # Second, since it rotates the queries in place.
            self._expanded.attend(queries, heads, kv_b.matrix, pages, out)
