"""Launches plan_latent, which lists a step's absorbed tokens, their splits, and the contexts to expand."""

from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.runtime.constants import constant
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import BATCH_INVARIANT_TOKENS
from oarlock.kernels.state import DeviceState, StepShape

EXPANDED_TILE = constant("EXPANDED_TILE")
_MIN_EXPANDED_TOKENS, _MAX_SPLITS = constant("MIN_EXPANDED_TOKENS"), constant("LATENT_MAX_SPLITS")
_SHARES_PER_SM = 6


class LatentWork:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState, context: int) -> None:
        """There is room to expand one `context`, and beside it a step's worth of short ones."""
        self._launcher, self._buffers, self._state = launcher, buffers, state
        tokens = state.limits.tokens
        self._shares = _SHARES_PER_SM * launcher.gpu.sms
        self.most_splits = max(
            BATCH_INVARIANT_TOKENS * min(_MAX_SPLITS, int(context**0.5 / 3) + 2), tokens + self._shares + 1
        )
        self.most_tiles = ceil_div(context, EXPANDED_TILE) + tokens // _MIN_EXPANDED_TOKENS
        table_words = round_up(state.page_tables[0].numel(), 4)
        self._words = 4 * tokens, 8 * self.most_splits, 4 * self.most_tiles, 4, table_words
        buffers.reserve(Region.LATENT_WORK, torch.int32, sum(self._words))

    @property
    def argument(self) -> dict[str, Any]:
        return dict(zip(("absorbed", "splits", "tiles", "counts"), self._parts, strict=False))

    @property
    def expanded_table(self) -> Tensor:
        like = self._state.page_tables[0]
        return self._parts[-1][: like.numel()].view(like.shape)

    @staticmethod
    def expands(shape: StepShape) -> bool:
        return shape.prefill and shape.tokens >= _MIN_EXPANDED_TOKENS

    def begin_step(self, shape: StepShape) -> None:
        state = self._state
        self._launcher.launch(
            "plan_latent",
            {},
            (1, 1),
            256,
            overlap=False,
            work=self.argument,
            segments=state.segments,
            segment_count=state.segment_count,
            tokens=state.tokens,
            expanded_table=self.expanded_table,
            table_stride=state.table_width,
            token_count=shape.tokens,
            tile_room=self.most_tiles if self.expands(shape) else 0,
            shares=self._shares if shape.tokens > BATCH_INVARIANT_TOKENS else 0,
        )

    @property
    def _parts(self) -> tuple[Tensor, ...]:
        return self._buffers.view(Region.LATENT_WORK, torch.int32, sum(self._words)).split_with_sizes(self._words)
