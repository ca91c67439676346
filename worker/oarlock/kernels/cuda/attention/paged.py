"""Chooses the attention kernels that a step needs."""

from functools import partial

from torch import Tensor

from oarlock.kernels.buffers import Buffers
from oarlock.kernels.cuda.attention.decode import DecodeAttention
from oarlock.kernels.cuda.attention.prefill import PrefillAttention
from oarlock.kernels.cuda.attention.qkv import mean_squares, prepare_qkv
from oarlock.kernels.cuda.attention.schedule import Schedule
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import BATCH_INVARIANT_TOKENS
from oarlock.kernels.operands import Activations, Heads, KvPages, Qkv
from oarlock.kernels.state import DeviceState, StepShape


class PagedAttention:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        schedule = Schedule(launcher, buffers, state)
        self._launcher = launcher
        self._state = state
        self._decode = DecodeAttention(launcher, buffers, schedule)
        self._prefill = PrefillAttention(launcher, schedule)
        self.reserve, self.begin_step = self._decode.reserve, schedule.begin_step
        self.mean_squares = partial(mean_squares, launcher)

    def append(self, qkv: Qkv, heads: Heads, pages: KvPages) -> None:
        prepare_qkv(self._launcher, qkv, heads, pages, self._state.tokens[: len(qkv.queries)])

    def attend(
        self, qkv: Qkv, heads: Heads, pages: KvPages, shape: StepShape, inverse_perm: Tensor | None, out: Tensor
    ) -> Activations:
        if not shape.decoding:  # Otherwise decode attention does it.
            self.append(qkv, heads, pages)
        inverse_perm = inverse_perm if shape.tokens <= BATCH_INVARIANT_TOKENS else None
        self._decode.attend(qkv, heads, pages, shape, inverse_perm, out)
        if shape.prefill:
            self._prefill.attend(qkv, heads, pages, out)
        return Activations(out, ordered=inverse_perm is not None)

    def attend_chunks(self, queries: Tensor, heads: Heads, pages: KvPages, out: Tensor) -> None:
        """Only a prefill step's segments of 64 tokens or more, in the slots whose first page is not negative."""
        prepare_qkv(self._launcher, Qkv(queries), heads, pages, self._state.tokens[: len(out)])
        self._prefill.attend(Qkv(queries), heads, pages, out)
