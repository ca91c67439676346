"""Lays a plan's segments out as one batch of tokens, padded to a size that has a CUDA graph."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from oarlock.core.plan import CONTINUE, Segment, StepLimits, VerifyStep
from oarlock.kernels.limits import MAX_VERIFY_TOKENS
from oarlock.kernels.state import DeviceState, Purpose, StepShape
from oarlock.runner.uploads import Uploads

VERIFY_SIZES = [8, 16, MAX_VERIFY_TOKENS]

Work = dict[Hashable, Callable[[], None]]  # All that may be launched, each to become a graph.


@dataclass(frozen=True, slots=True)
class Batch:
    shape: StepShape
    logits: int  # Rows of results, padding included.
    result_rows: list[int]  # Where the plan's results will be, in its order,
    result_slots: list[int]  # and whose they are.


def _sizes(least: int, most: int) -> list[int]:
    """Close enough that padding costs little: at most an eighth of a large step."""
    sizes, size = [], least
    while size < most:
        sizes.append(size)
        size += size if size < 16 else 16 if size < 128 else 32 if size < 256 else max(64, 2 ** size.bit_length() // 16)
    return [*sizes, most]


def step_shapes(limits: StepLimits, adapters: bool) -> list[StepShape]:
    """Every shape that a step is padded to."""
    phases = ((True, _sizes(1, limits.slots)), (False, _sizes(8, limits.tokens)))
    return [
        StepShape(size, decoding, adapted)
        for decoding, sizes in phases
        for size in sizes
        for adapted in {False, adapters}
    ]


def logit_sizes(limits: StepLimits) -> list[int]:
    """Every count of logits that a prefill step's are padded to."""
    return _sizes(8, limits.logits)


def padded(count: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, count)]


class BatchBuilder:
    def __init__(self, state: DeviceState, uploads: Uploads) -> None:
        self._state = state
        self._uploads = uploads
        shapes = step_shapes(state.limits, adapters=False)
        self._token_sizes = {
            phase: [shape.tokens for shape in shapes if shape.decoding == phase] for phase in (True, False)
        }
        self._logit_sizes = logit_sizes(state.limits)

    def build(self, segments: Sequence[Segment], adapters: bool, verify: VerifyStep | None) -> Batch:
        """Uploads the segments too."""
        counts = [segment.count + (min(verify.alternates, segment.count - 1) if verify else 0) for segment in segments]
        if verify:
            self._uploads.put(self._state.confidence_floor, 0, np.float32(verify.confidence_floor).view(np.int32))
            shape = StepShape(padded(sum(counts), VERIFY_SIZES), False, adapters, Purpose.VERIFY)
        else:
            decoding = all(segment.start == CONTINUE for segment in segments)
            shape = StepShape(padded(sum(counts), self._token_sizes[decoding]), decoding, adapters)
        prefill, first_token = shape.prefill, 0
        words: list[int] = []
        result_rows: list[int] = []
        result_slots: list[int] = []
        for segment, count in zip(segments, counts, strict=True):
            first_logits = len(result_rows) if prefill else first_token + segment.count - segment.logits
            logits, drafts = (count, segment.count - 1) if verify else (segment.logits, 0)
            words += (segment.slot, segment.start, count, logits, first_token, first_logits, drafts)
            result_rows += range(first_logits, first_logits + segment.logits)
            result_slots += [segment.slot] * segment.logits
            first_token += count
        self._uploads.put(self._state.segments, 0, words)
        self._uploads.put(self._state.segment_count, 0, len(segments))
        logits = shape.tokens if not prefill else padded(len(result_rows), self._logit_sizes) if result_rows else 0
        return Batch(shape, logits, result_rows, result_slots)
