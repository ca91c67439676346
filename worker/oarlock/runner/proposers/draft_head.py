"""Drafts with a head, which follows every step of the model so as to read its hidden states."""

from collections.abc import Hashable
from functools import partial

from msgspec.structs import replace

from oarlock.core.speculation import BLOCK_HEAD, HEAD
from oarlock.kernels.limits import MAX_VERIFY_TOKENS
from oarlock.kernels.state import Purpose, StepShape
from oarlock.models.decoder import Decoder
from oarlock.models.layers.dflash import DFlashHead
from oarlock.models.layers.draft_heads import DraftHead
from oarlock.runner.batch import VERIFY_SIZES, padded, step_shapes
from oarlock.runner.proposers.base import Proposer
from oarlock.runner.proposers.passes import DraftPasses


class _Follower(Proposer):
    def _add_following(self, decoder: Decoder, head: DraftHead) -> None:
        share = len(head.kv_cache.specs) / max(len(decoder.kv_cache.specs), 1)
        self.profile = replace(self.profile, attention_share=share)
        shapes = step_shapes(decoder.context.limits, adapters=False)
        self.work |= {("follow", shape): partial(head.follow, shape) for shape in shapes}

    def after_step(self, shape: StepShape) -> list[Hashable]:
        return [("follow", StepShape(shape.tokens, shape.decoding))]


class HeadDraft(DraftPasses, _Follower):
    """A pass for each draft token."""

    def __init__(self, decoder: Decoder, head: DraftHead, token_limit: int) -> None:
        super().__init__(decoder.context, HEAD, partial(head.draft, token_limit=token_limit), of_head=True)
        self._add_following(decoder, head)


class BlockDraft(_Follower):
    """One pass for them all."""

    def __init__(self, decoder: Decoder, head: DFlashHead, token_limit: int) -> None:
        self._mask_id = head.spec.mask_id
        self.profile = replace(BLOCK_HEAD, max_depth=min(BLOCK_HEAD.max_depth, head.spec.block_size - 1))
        self.work = {shape: partial(head.draft, shape, token_limit) for shape in map(self._shape, VERIFY_SIZES)}
        self._add_following(decoder, head)

    def propose(self, segments: int, depth: int, adapters: bool) -> list[Hashable]:
        return [self._shape(segments * (1 + depth))]

    def draft_pass(self, segments: int) -> Hashable:
        return self._shape(min(segments * (1 + self.profile.max_depth), MAX_VERIFY_TOKENS))

    def _shape(self, tokens: int) -> StepShape:
        return StepShape(padded(tokens, VERIFY_SIZES), purpose=Purpose.VERIFY, mask_id=self._mask_id)
