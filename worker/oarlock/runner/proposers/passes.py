"""What the proposers share that run some layers once for each draft token."""

from collections.abc import Callable, Hashable
from functools import partial

from msgspec.structs import replace

from oarlock.core.plan import MAX_VERIFY_SEGMENTS
from oarlock.core.speculation import ProposerProfile
from oarlock.kernels.state import Purpose, StepShape
from oarlock.models.layers.context import RankContext
from oarlock.runner.batch import padded, step_shapes
from oarlock.runner.proposers.base import Proposer


class DraftPasses(Proposer):
    def __init__(
        self,
        context: RankContext,
        profile: ProposerProfile,
        one_pass: Callable[[StepShape], None],
        of_head: bool = False,
    ) -> None:
        self._of_head = of_head
        steps = step_shapes(context.limits, context.settings.adapter_slots > 0)
        steps = [shape for shape in steps if shape.decoding and shape.tokens <= MAX_VERIFY_SEGMENTS]
        self._sizes = sorted({shape.tokens for shape in steps})
        # To stop early the device itself loops over the passes, and a graph's loop cannot hold NCCL's nodes.
        self.profile = replace(profile, alternates=context.limits.alternates, stops_early=context.shard.ranks == 1)
        shapes = (self._shape(shape.tokens, shape.adapters) for shape in steps)
        self.work = {shape: partial(one_pass, shape) for shape in shapes}
        if self.profile.stops_early:
            loop = context.backend.speculation.draft_loop
            self.work = {shape: partial(loop, work) for shape, work in self.work.items()}

    def propose(self, segments: int, depth: int, adapters: bool) -> list[Hashable]:
        return [self._shape(segments, adapters)] * (min(depth, 1) if self.profile.stops_early else depth)

    def draft_pass(self, segments: int) -> Hashable:
        return self._shape(segments, adapters=False)

    def _shape(self, segments: int, adapters: bool) -> StepShape:
        tokens = padded(segments, self._sizes)
        return StepShape(tokens, True, adapters and not self._of_head, Purpose.DRAFT, of_head=self._of_head)
