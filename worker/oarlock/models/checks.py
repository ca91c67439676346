"""Checks, before any rank starts, that a model suits its draft model and the rank count."""

from oarlock.core.errors import StartupError
from oarlock.models.sharding import check_width
from oarlock.models.spec import ModelSpec

_VOCABULARY_PADDING = 512  # Models of one family pad the same tokens to different sizes.


def check_draft(spec: ModelSpec, draft: ModelSpec) -> None:
    if abs(draft.vocab_size - spec.vocab_size) > _VOCABULARY_PADDING:
        raise StartupError(f"--draft has a vocabulary of {draft.vocab_size} tokens, and the model of {spec.vocab_size}")
    if spec.long_rope_after and not draft.long_rope_after:
        raise StartupError("the model switches to long RoPE frequencies, so --draft must have them too")


def check_rank_count(spec: ModelSpec, ranks: int) -> None:
    for block in spec.all_blocks:
        block.check_ranks(ranks)
    check_width(spec.vocab_size, ranks)
