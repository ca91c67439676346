"""Launches the kernels that only speculation needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.core.plan import LONGEST_MATCH, MAX_VERIFY_SEGMENTS
from oarlock.kernels.buffers import Buffers
from oarlock.kernels.cuda.runtime.graph_loop import captured_loop
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import KvPages
from oarlock.kernels.state import Carry, DeviceState


class CudaSpeculation:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self._launch = launcher.launch
        self._buffers = buffers
        self._state = state
        self._goes_on = state.words.new_zeros(1)
        self._rejection = {"gaps": state.gaps, "log_errors": state.log_errors, "floor": state.confidence_floor}
        self._parts = state.words.new_empty(0, dtype=torch.int64)
        self._shared: dict[str, Any] = {
            "segments": state.segments,
            "segment_count": state.segment_count,
            "lengths": state.lengths,
            "history": state.history,
            "history_stride": state.history.stride(0),
        }

    def bind_kv_cache(self, pool: Sequence[KvPages]) -> None:
        self._parts = self._parts.new_tensor(
            [
                (part.data_ptr(), table.data_ptr(), len(part), *(part.itemsize * each for each in part.stride()[:3]))
                for keys, values, table in pool
                for part in (keys, values)
            ]
        )

    def ngram_lookup(self) -> None:
        self._launch(
            "ngram_lookup",
            {"LONGEST_MATCH": LONGEST_MATCH},
            (MAX_VERIFY_SEGMENTS, 1),
            1024,
            overlap=False,
            **self._shared,
        )

    def draft_loop(self, draft_step: Callable[[], None]) -> None:
        if self._goes_on.is_cuda and torch.cuda.is_current_stream_capturing():
            with captured_loop(self._buffers.upload_stream) as condition:
                draft_step()
                self._continue_drafting(condition)
            return
        while True:  # Outside a graph, the host has to wait for each answer.
            draft_step()
            self._continue_drafting(None)
            if self._goes_on.is_meta or not self._goes_on.item():
                return

    def _continue_drafting(self, condition: int | None) -> None:
        state = self._state
        self._launch(
            "continue_drafting",
            {},
            (1, 1),
            32,
            overlap=False,
            rejection=self._rejection,
            segments=state.segments,
            segment_count=state.segment_count,
            lengths=state.lengths,
            drafted=state.drafted,
            goes_on=self._goes_on,
            condition=condition,
            in_graph=condition is not None,
        )

    def carry_hidden(self, rows: Tensor, carried: Tensor, carry: Carry) -> None:
        state = self._state
        self._launch(
            "carry_hidden",
            {},
            (len(rows), 1),
            256,
            overlap=False,
            history=state.history,
            lengths=state.lengths,
            tokens=state.tokens,
            rows=rows,
            carried=carried,
            history_stride=state.history.stride(0),
            width=rows.shape[1],
            carry=carry,
        )

    def accept(self) -> None:
        state = self._state
        self._launch(
            "accept_drafts",
            {},
            (MAX_VERIFY_SEGMENTS, 1),
            1024,
            overlap=False,
            rejection=self._rejection,
            tokens=state.tokens,
            parts=self._parts,
            part_count=len(self._parts),
            results=state.results,
            drafted=state.drafted,
            **self._shared,
        )
