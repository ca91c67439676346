"""Launches begin_step, which lists a step's tokens and attention's work: splits for decode, query tiles for prefill."""

from typing import NamedTuple

import torch
from torch import Tensor

from oarlock.core.plan import PAGE_TOKENS
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.limits import BATCH_INVARIANT_TOKENS
from oarlock.kernels.state import DeviceState, StepShape

SPLIT_MULTIPLE = 6 * PAGE_TOKENS  # The most positions that a block of decode attention loads at once.
_SPLIT_WORDS, _TILE_WORDS = 16, 4


class SplitRule(NamedTuple):
    """How a layer splits a context. Layers with the same rule share one list."""

    window: int
    max_splits: int
    min_split: int


class Schedule:
    def __init__(self, launcher: Launcher, buffers: Buffers, state: DeviceState) -> None:
        self._launcher = launcher
        self._buffers = buffers
        self._state = state
        self._most_tokens = max(state.limits.slots, BATCH_INVARIANT_TOKENS)  # That use decode attention in one step.
        self._rules: list[SplitRule] = []
        self._rule_table = self._counts = state.words.new_zeros(1)
        buffers.reserve(Region.TILES, torch.int32, state.limits.tokens, _TILE_WORDS)  # Every step fills it.

    def reserve(self, rule: SplitRule) -> None:
        if rule not in self._rules:
            self._rules.append(rule)
            self._rule_table = self._state.words.new_tensor(self._rules)
            self._counts = self._state.words.new_zeros(1 + len(self._rules))
        self._buffers.reserve(Region.SPLITS, torch.int32, *self._splits_shape)

    def most_splits(self, rule: SplitRule) -> int:
        return self._most_tokens * rule.max_splits

    def splits(self, rule: SplitRule) -> tuple[Tensor, Tensor]:
        """The list, and its length."""
        index = self._rules.index(rule)
        return self._splits[index], self._counts[1 + index]

    def query_tiles(self) -> tuple[Tensor, Tensor]:
        """Likewise."""
        return self._tiles, self._counts[0]

    def begin_step(self, shape: StepShape) -> None:
        state = self._state
        self._launcher.launch(
            "begin_step",
            {},
            (1, 1),
            256,
            overlap=False,
            segments=state.segments,
            segment_count=state.segment_count,
            slots=state.slots,
            history=state.history,
            rules=self._rule_table,
            alternates=state.alternates,
            gaps=state.gaps,
            spare_rows=state.spare_rows,
            drafted=state.drafted,
            lengths=state.lengths,
            tokens=state.tokens,
            logit_tokens=state.logit_tokens,
            tiles=self._tiles,
            splits=self._splits,
            counts=self._counts,
            history_stride=state.history.stride(0),
            page_stride=state.table_width,
            split_stride=self._splits_shape[1],
            rule_count=len(self._rules),
            token_count=shape.tokens,
            logit_count=state.limits.logits,
            prefill=shape.prefill,
            purpose=shape.purpose,
            draft_inputs=1 if shape.decoding else 2,
            lag=shape.of_head,
            mask_id=shape.mask_id,
            # A large batch fills the GPU without splitting, and does not promise the same bits.
            min_split_factor=1 if shape.tokens <= BATCH_INVARIANT_TOKENS else 4,
            split_multiple=SPLIT_MULTIPLE,
        )

    @property
    def _splits_shape(self) -> tuple[int, int, int]:
        return len(self._rules), max(map(self.most_splits, self._rules), default=0), _SPLIT_WORDS

    @property
    def _splits(self) -> Tensor:
        return self._buffers.view(Region.SPLITS, torch.int32, *self._splits_shape)

    @property
    def _tiles(self) -> Tensor:
        return self._buffers.view(Region.TILES, torch.int32, self._state.limits.tokens, _TILE_WORDS)
