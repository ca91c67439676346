"""What the device knows about each slot and about the current step. csrc/common/step.cuh has the records' twins."""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.core.plan import PAGE_TOKENS, StepLimits
from oarlock.core.requests import MAX_LOGIT_BIAS, MAX_TOP_LOGPROBS
from oarlock.kernels.limits import BATCH_INVARIANT_TOKENS

SLOT = np.dtype(
    [("seed", "u8")]
    + [(name, "f4") for name in ("temperature", "top_p", "min_p")]
    + [(f"{kind}_penalty", "f4") for kind in ("repetition", "presence", "frequency")]
    + [(name, "i4") for name in ("top_k", "top_logprobs", "score", "prompt_tokens", "bias_count")]
    + [(name, "i4") for name in ("angle_offset", "adapter", "constrained")]
)
BIAS = np.dtype([("id", "i4"), ("value", "f4")])
RESULT = np.dtype([("id", "i4"), ("logprob", "f4"), ("top", [("logprob", "f4"), ("id", "i4")], MAX_TOP_LOGPROBS)])
SEGMENT_WORDS = 7  # slot, start, count, logits, first token, first row of logits, draft tokens
TOKEN_WORDS = 8
ID, SLOT_INDEX, POSITION, KV_INDEX, ANGLE_ROW, ADAPTER, ENDS_SEGMENT, IS_ALTERNATE = range(TOKEN_WORDS)
ALTERNATES = 8  # A slot keeps those of so many consecutive positions.


class DeviceState:
    """All of it is 32-bit words of one tensor, so that the host sets any part with one scatter."""

    def __init__(self, limits: StepLimits, device: torch.device) -> None:
        slots, pages = limits.slots, ceil_div(limits.max_context, PAGE_TOKENS)
        shapes = [
            (slots, limits.max_context + 1),
            (slots, pages),
            (slots,),
            (slots, SLOT.itemsize // 4),
            (slots, MAX_LOGIT_BIAS * BIAS.itemsize // 4),
            (slots, ALTERNATES),
            (slots, ALTERNATES),
            (slots,),
            (1,),
            (1,),
            (1,),
            (1,),
            (slots, SEGMENT_WORDS),
            (limits.tokens, TOKEN_WORDS),
            (limits.logits,),
            (limits.logits, RESULT.itemsize // 4),
        ]
        sizes = [round_up(math.prod(shape), 4) for shape in shapes]
        self.limits = limits
        self.words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        (
            self.history,  # Each slot's tokens.
            self.page_table,
            self.lengths,  # How many of a slot's tokens have been computed.
            self.slots,
            self.biases,
            self.alternates,
            gaps,
            log_errors,
            confidence_floor,
            self.drafted,  # How many draft tokens each segment has so far.
            self.spare_rows,  # Where the KV pool's rows for alternates begin.
            self.segment_count,
            self.segments,
            self.tokens,  # This and the next come from the segments, by begin_step.
            self.logit_tokens,  # For each row of logits, its token's index, or -1.
            self.results,
        ) = (part[: math.prod(shape)].view(shape) for part, shape in zip(self.words.split(sizes), shapes, strict=True))
        self.gaps: torch.Tensor = gaps.view(torch.float32)  # From each draft token to its alternate, in logits.
        self.log_errors: torch.Tensor = log_errors.view(
            torch.float32
        )  # See csrc/speculation/rejection.cuh. They outlast requests.
        self.confidence_floor: torch.Tensor = confidence_floor.view(torch.float32)  # Of this verify step.


class Masks(NamedTuple):
    """Which tokens some rows of logits may draw."""

    indices: torch.Tensor  # int32: for each row of logits, its row of `bits`, or -1 to leave it as it is.
    bits: torch.Tensor  # int32 [masks, mask_words]


class Purpose(IntEnum):
    """What a pass over a model is for. Only a plain one advances the slots by itself."""

    PLAIN = 0
    DRAFT = 1  # Draws one more draft token for each segment, and an alternate beside it.
    VERIFY = 2  # Draws after each of a segment's tokens, and appends nothing.
    DRAFT_PREFILL = 3  # A draft model computes the keys and values of a plain step's tokens.


class StepShape(NamedTuple):
    """All that the host knows of a step when it launches its kernels. Steps of equal shape share a CUDA graph."""

    tokens: int  # Padding included.
    decoding: bool = False  # Every segment is one token, sampled by the step before.
    adapters: bool = False  # Some segment has an adapter.
    purpose: Purpose = Purpose.PLAIN
    candidates: bool = False  # The ranks exchange their best tokens, and not their logits.

    @property
    def prefill(self) -> bool:
        """Segments of several tokens use prefill attention, and only the tokens that need logits go to the head."""
        return not self.decoding and self.tokens > BATCH_INVARIANT_TOKENS
