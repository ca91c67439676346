"""Drafts with a smaller model. That has its own keys and values, in the same pages, and no adapters."""

from collections.abc import Hashable
from functools import partial

from oarlock.kernels.state import Purpose, StepShape
from oarlock.models.decoder import Decoder
from oarlock.runner.batch import padded, step_shapes
from oarlock.runner.proposers.self_draft import SelfDraft


class DraftModel(SelfDraft):
    has_cache = True

    def __init__(self, draft: Decoder, token_limit: int) -> None:
        super().__init__(draft, token_limit)
        limits = draft.context.limits
        shapes = [shape._replace(purpose=Purpose.DRAFT_PREFILL) for shape in step_shapes(limits, adapters=False)]
        shapes += [self._catch_up(segments) for segments in self._sizes]
        self.work |= {shape: partial(draft.step, shape, token_limit) for shape in shapes}

    def propose(self, segments: int, depth: int, adapters: bool) -> list[Hashable]:
        return [self._catch_up(segments), *super().propose(segments, depth - 1, adapters=False)]

    def before_step(self, shape: StepShape) -> list[Hashable]:
        return [shape._replace(adapters=False, purpose=Purpose.DRAFT_PREFILL)]

    def _catch_up(self, segments: int) -> StepShape:
        """The first pass takes two tokens of each segment: the last verify step may have accepted one it never ran."""
        return StepShape(2 * padded(segments, self._sizes), purpose=Purpose.DRAFT)
