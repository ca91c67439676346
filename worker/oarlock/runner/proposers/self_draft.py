"""Drafts with the model's own 4-bit copy, over the exact keys and values."""

from collections.abc import Hashable
from functools import partial

from msgspec.structs import replace

from oarlock.core.plan import MAX_VERIFY_SEGMENTS
from oarlock.core.speculation import DRAFT
from oarlock.kernels.state import Purpose, StepShape
from oarlock.models.decoder import Decoder
from oarlock.runner.batch import padded, step_shapes
from oarlock.runner.proposers.base import Proposer


class SelfDraft(Proposer):
    def __init__(self, decoder: Decoder, token_limit: int) -> None:
        context = decoder.context
        shapes = [
            shape._replace(purpose=Purpose.DRAFT)
            for shape in step_shapes(context.limits, context.settings.adapter_slots > 0)
            if shape.decoding and shape.tokens <= MAX_VERIFY_SEGMENTS
        ]
        self._sizes = sorted({shape.tokens for shape in shapes})
        # To stop early the device itself loops over the passes, and a graph's loop cannot hold NCCL's nodes.
        self.profile = replace(
            DRAFT, alternates=not context.limits.layout.state_pages, stops_early=context.shard.ranks == 1
        )
        self.work = {shape: partial(decoder.step, shape, token_limit) for shape in shapes}
        if self.profile.stops_early:
            loop = context.backend.speculation.draft_loop
            self.work = {shape: partial(loop, one_pass) for shape, one_pass in self.work.items()}

    def propose(self, segments: int, depth: int, adapters: bool) -> list[Hashable]:
        return [self._shape(segments, adapters)] * (min(depth, 1) if self.profile.stops_early else depth)

    def draft_pass(self, segments: int) -> Hashable:
        return self._shape(segments, adapters=False)

    def _shape(self, segments: int, adapters: bool) -> StepShape:
        return StepShape(padded(segments, self._sizes), True, adapters, Purpose.DRAFT)
