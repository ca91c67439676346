"""Launches the two kernels that only a round of speculation needs."""

from collections.abc import Sequence

import torch

from oarlock.core.plan import LONGEST_MATCH, ROUND_ROWS
from oarlock.kernels.cuda.launcher import Launcher
from oarlock.kernels.operands import KvPages
from oarlock.kernels.state import DeviceState


class Rounds:
    def __init__(self, launcher: Launcher, state: DeviceState) -> None:
        self._launch = launcher.launch
        self._state = state
        self._parts = state.words.new_empty(0, dtype=torch.int64)
        self._shared = {
            "rows": state.rows,
            "row_count": state.row_count,
            "lengths": state.lengths,
            "history": state.history,
            "history_stride": state.history.stride(0),
        }

    def expect(self, pool: Sequence[KvPages]) -> None:
        self._parts = self._parts.new_tensor(
            [(part.data_ptr(), len(part), part[0].nbytes, part[0, 0].nbytes) for pages in pool for part in pages]
        )

    def look_up(self) -> None:
        self._launch("look_up", {"LONGEST_MATCH": LONGEST_MATCH}, (ROUND_ROWS, 1), 1024, overlap=False, **self._shared)

    def accept(self) -> None:
        state = self._state
        self._launch(
            "accept_guesses",
            {},
            (ROUND_ROWS, 1),
            1024,
            overlap=False,
            tokens=state.tokens,
            parts=self._parts,
            part_count=len(self._parts),
            results=state.results,
            guessed=state.guessed,
            **self._shared,
        )
