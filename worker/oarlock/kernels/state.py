"""What the device knows about each slot and about the current step. csrc/common/step.cuh has the records' twins."""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.core.plan import PAGE_TOKENS, StepLimits
from oarlock.core.requests import MAX_LOGIT_BIAS, MAX_TOP_LOGPROBS
from oarlock.kernels.limits import BATCH_INVARIANT_TOKENS, MAX_VERIFY_TOKENS

SLOT = np.dtype(
    [("seed", "u8")]
    + [(name, "f4") for name in ("temperature", "top_p", "min_p")]
    + [(f"{kind}_penalty", "f4") for kind in ("repetition", "presence", "frequency")]
    + [(name, "i4") for name in ("top_k", "top_logprobs", "score", "prompt_tokens", "bias_count")]
    + [(name, "i4") for name in ("angle_offset", "adapter", "constrained", "min_tokens", "early_stop_count")]
)
BIAS = np.dtype([("id", "i4"), ("value", "f4")])
_TOP = [("logprob", "f4"), ("id", "i4")]
RESULT = np.dtype([("id", "i4"), ("logprob", "f4"), ("top", _TOP, MAX_TOP_LOGPROBS), ("diverged", "i4")])
SEGMENT_WORDS = 7  # slot, start, count, logits, first token, first row of logits, draft tokens
TOKEN_WORDS = 8
ID, SLOT_INDEX, POSITION, KV_INDEX, ANGLE_ROW, ADAPTER, ENDS_SEGMENT, IS_ALTERNATE = range(TOKEN_WORDS)
SPARE_PAGES = MAX_VERIFY_TOKENS // PAGE_TOKENS  # Of each page table, for alternates.
ALTERNATES = 8  # A slot keeps those of so many consecutive positions.


class _Field(NamedTuple):
    shape: Callable[[StepLimits], tuple[int, ...]]
    dtype: torch.dtype


def _field(shape: Callable[[StepLimits], tuple[int, ...]] = lambda _: (1,), dtype: torch.dtype = torch.int32) -> Any:
    """Declares a part of DeviceState, which each instance replaces with a view of its words."""
    return _Field(shape, dtype)


def _table_width(limits: StepLimits) -> int:
    return max(ceil_div(limits.max_context, PAGE_TOKENS), SPARE_PAGES)


class DeviceState:
    """All of it is 32-bit words of one tensor, so that the host sets any part with one scatter."""

    # Of each slot.
    history: Tensor = _field(lambda most: (most.slots, most.max_context + 1))  # Its tokens.
    # The last row of each has the spare pages.
    page_tables: Tensor = _field(lambda most: (len(most.layout.windows), most.slots + 1, _table_width(most)))
    lengths: Tensor = _field(lambda most: (most.slots,))  # How many of its tokens have been computed.
    slots: Tensor = _field(lambda most: (most.slots, SLOT.itemsize // 4))
    biases: Tensor = _field(lambda most: (most.slots, MAX_LOGIT_BIAS * BIAS.itemsize // 4))

    # For recurrent layers. The table has a running state's pages, and then those for its next snapshot.
    state_table: Tensor = _field(lambda most: (most.slots, most.layout.state_pages + most.layout.snapshot_pages))
    origins: Tensor = _field(lambda most: (most.slots,))  # A segment from here finds an empty ring, and at 0 no state.
    snapshot_at: Tensor = _field(lambda most: (most.slots,))  # A segment with this position writes a snapshot.

    # For speculation. csrc/speculation/rejection.cuh explains the floats.
    alternates: Tensor = _field(lambda most: (most.slots, ALTERNATES))
    gaps: Tensor = _field(lambda most: (most.slots, ALTERNATES), torch.float32)  # From draft token to alternate.
    log_errors: Tensor = _field(lambda most: (most.slots,), torch.float32)  # They outlast requests.
    confidence_floor: Tensor = _field(dtype=torch.float32)  # Of this verify step.
    drafted: Tensor = _field()  # How many draft tokens each segment has so far.
    spare_rows: Tensor = _field()  # The first KV index for alternates, or -1 if there may be none.

    # For experts. csrc/experts/routes.cuh explains both.
    spread_padding: Tensor = _field()
    expert_reads: Tensor = _field(lambda _: (4,))  # Two int64 sums over decode steps, until the runner takes them.

    # Of the step. begin_step makes the tokens from the segments.
    segment_count: Tensor = _field()
    segments: Tensor = _field(lambda most: (most.slots, SEGMENT_WORDS))
    tokens: Tensor = _field(lambda most: (most.tokens, TOKEN_WORDS))
    logit_tokens: Tensor = _field(lambda most: (most.logits,))  # For each row of logits, its token's index, or -1.
    results: Tensor = _field(lambda most: (most.logits, RESULT.itemsize // 4))

    def __init__(self, limits: StepLimits, device: torch.device) -> None:
        fields = {name: field for name, field in vars(DeviceState).items() if isinstance(field, _Field)}
        sizes = [round_up(math.prod(field.shape(limits)), 4) for field in fields.values()]
        self.limits = limits
        self.table_width = _table_width(limits)
        self.words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        for (name, field), part in zip(fields.items(), self.words.split(sizes), strict=True):
            shape = field.shape(limits)
            setattr(self, name, part[: math.prod(shape)].view(field.dtype).view(shape))


class LogitsShard(NamedTuple):
    """One rank's part of the vocabulary."""

    values: Tensor  # float32 [rows, width]
    first_id: int
    ranks: int
    all_gather: Callable[[Tensor, Tensor], None]  # From this rank's part, to [ranks, ...].


class Masks(NamedTuple):
    """Which tokens some rows of logits may draw."""

    indices: Tensor  # int32: for each row of logits, its row of `bits`, or -1 to leave it as it is.
    bits: Tensor  # int32 [masks, mask_words]


class Purpose(IntEnum):
    """What a pass over a model is for. Only a plain one advances the slots by itself."""

    PLAIN = 0
    DRAFT = 1  # Draws one more draft token for each segment, and an alternate beside it.
    VERIFY = 2  # Draws after each of a segment's tokens, and appends nothing.
    DRAFT_PREFILL = 3  # A draft model computes the keys and values of a plain step's tokens.


class Carry(IntEnum):
    """How hidden states move between a draft head's rows and the slots, which each keep one for the next draft."""

    AFTER_STEP = 0  # A slot keeps that of its last computed position, and each token takes the id that follows it.
    LOAD = 1
    SAVE = 2


class StepShape(NamedTuple):
    """All that the host knows of a step when it launches its kernels. Steps of equal shape share a CUDA graph."""

    tokens: int  # Padding included.
    decoding: bool = False  # Every segment is one token, sampled by the step before.
    adapters: bool = False  # Some segment has an adapter.
    purpose: Purpose = Purpose.PLAIN
    whole_logits: bool = False  # The ranks gather them, for a row that their shortlists cannot serve.
    of_head: bool = False  # A draft head's pass, in which a token stands at the position before its own.
    mask_id: int = -1  # If set, it replaces the draft tokens of a verify step, and each is drawn from its own row.

    @property
    def prefill(self) -> bool:
        """Segments of several tokens use prefill attention, and only the tokens that need logits go to the head."""
        return not self.decoding and self.tokens > BATCH_INVARIANT_TOKENS
