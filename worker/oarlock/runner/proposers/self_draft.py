"""Drafts with the model's own 4-bit copy, over the exact keys and values."""

from functools import partial

from oarlock.core.speculation import DRAFT
from oarlock.models.decoder import Decoder
from oarlock.runner.proposers.passes import DraftPasses


class SelfDraft(DraftPasses):
    def __init__(self, decoder: Decoder, token_limit: int) -> None:
        super().__init__(decoder.context, DRAFT, partial(decoder.step, token_limit=token_limit))
