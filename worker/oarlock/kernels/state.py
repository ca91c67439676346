"""What the device knows about each slot and about the current step. csrc/step.cuh has the records' twins."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.core.plan import PAGE_TOKENS, StepLimits
from oarlock.core.requests import MAX_LOGIT_BIAS, MAX_TOP_LOGPROBS

SAMPLING = np.dtype(
    [("seed", "u8")]
    + [(name, "f4") for name in ("temperature", "top_p", "min_p")]
    + [(f"{kind}_penalty", "f4") for kind in ("repetition", "presence", "frequency")]
    + [(name, "i4") for name in ("top_k", "top_logprobs", "score", "prompt_tokens", "bias_count", "unused")]
)
BIAS = np.dtype([("id", "i4"), ("value", "f4")])
RESULT = np.dtype([("id", "i4"), ("logprob", "f4"), ("top", [("logprob", "f4"), ("id", "i4")], MAX_TOP_LOGPROBS)])
ROW_WORDS = 6  # slot, start, count, logits, first token, first row of logits
TOKEN_WORDS = 4  # id, slot, position, index in the KV pool


class DeviceState:
    """All of it is int32 words of one tensor, so that the host sets any part with one copy and one scatter."""

    def __init__(self, limits: StepLimits, device: torch.device) -> None:
        slots, pages = limits.slots, ceil_div(limits.max_context, PAGE_TOKENS)
        shapes = [
            (slots, limits.max_context + 1),
            (slots, pages),
            (slots,),
            (slots, SAMPLING.itemsize // 4),
            (slots, MAX_LOGIT_BIAS * BIAS.itemsize // 4),
            (1,),
            (slots, ROW_WORDS),
            (slots * (pages + 5),),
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
            self.sampling,
            self.biases,
            self.row_count,
            self.rows,
            self.dense_indices,  # Holds the tensors of the step's DenseBatches.
            self.tokens,  # This and the next come from the rows, by begin_step.
            self.logit_tokens,  # For each row of logits, its token's index, or -1.
            self.results,
        ) = (part[: math.prod(shape)].view(shape) for part, shape in zip(self.words.split(sizes), shapes, strict=True))


@dataclass(frozen=True, slots=True)
class DenseBatch:
    """Prefill rows that one call of dense attention serves. Each row's keys are a slice of the pool or of a copy."""

    tokens: slice
    query_starts: Tensor  # [rows + 1], within `tokens`.
    key_starts: Tensor  # [rows + 1]; the last is not used.
    key_lengths: Tensor  # [rows]
    longest_query: int
    longest_key: int
    gathered_pages: Tensor | None  # The pages to copy, in order; None where every row's pages are consecutive.


@dataclass(frozen=True, slots=True)
class StepShape:
    """All that the host knows of a step when it launches its kernels. Steps of equal shape share a CUDA graph."""

    tokens: int  # Padding included.
    paged_tokens: int  # The first so many use paged attention; the others belong to `dense`.
    single_tokens: bool = False  # No row has two tokens.
    gathered_logits: int | None = None  # How many tokens to pick for the head; None sends them all.
    dense: tuple[DenseBatch, ...] = ()

    @property
    def logits(self) -> int:
        return self.tokens if self.gathered_logits is None else self.gathered_logits
