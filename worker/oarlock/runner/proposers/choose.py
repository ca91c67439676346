"""Which proposers a model gets."""

from oarlock.core.settings import Settings
from oarlock.kernels.limits import MAX_VERIFY_TOKENS
from oarlock.models.decoder import Decoder
from oarlock.models.layers.dflash import DFlashHead
from oarlock.runner.proposers.base import Proposer
from oarlock.runner.proposers.draft_head import BlockDraft, HeadDraft
from oarlock.runner.proposers.draft_model import DraftModel
from oarlock.runner.proposers.lookup import NgramLookup
from oarlock.runner.proposers.self_draft import SelfDraft


def speculates(settings: Settings) -> bool:
    return settings.speculation != "off" and max(settings.step_tokens, settings.max_streams) >= MAX_VERIFY_TOKENS


def make_proposers(decoder: Decoder, draft: Decoder | None, token_limit: int) -> list[Proposer]:
    """The most general one last."""
    if not speculates(decoder.context.settings):
        return []
    if draft:  # A step that verified a lookup would leave gaps in its keys and values.
        return [DraftModel(draft, min(token_limit, draft.spec.vocab_size))]
    proposers: list[Proposer] = [NgramLookup(decoder)]
    if isinstance(decoder.draft_head, DFlashHead):
        proposers.append(BlockDraft(decoder, decoder.draft_head, token_limit))
    elif decoder.draft_head:
        proposers.append(HeadDraft(decoder, decoder.draft_head, token_limit))
    elif any(projection.draft for projection in decoder.projections):
        proposers.append(SelfDraft(decoder, token_limit))
    return proposers
