"""Drafts with a head, which follows every step of the model so as to read its hidden states."""

from collections.abc import Hashable
from functools import partial

from msgspec.structs import replace

from oarlock.core.speculation import HEAD
from oarlock.kernels.state import StepShape
from oarlock.models.decoder import Decoder
from oarlock.models.layers.draft_heads import DraftHead
from oarlock.runner.batch import step_shapes
from oarlock.runner.proposers.passes import DraftPasses


class HeadDraft(DraftPasses):
    def __init__(self, decoder: Decoder, head: DraftHead, token_limit: int) -> None:
        profile = replace(HEAD, attention_share=1 / max(len(decoder.kv_cache.specs), 1))
        super().__init__(decoder.context, profile, partial(head.draft, token_limit=token_limit), of_head=True)
        shapes = step_shapes(decoder.context.limits, adapters=False)
        self.work |= {("follow", shape): partial(head.follow, shape) for shape in shapes}

    def after_step(self, shape: StepShape) -> list[Hashable]:
        return [("follow", StepShape(shape.tokens, shape.decoding))]
