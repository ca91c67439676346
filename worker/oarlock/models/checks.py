"""Checks, before any rank starts, that a model suits its draft model and the rank count."""

from oarlock.core.errors import StartupError
from oarlock.models.sharding import Shard
from oarlock.models.spec import ModelSpec

_VOCABULARY_PADDING = 512  # Models of one family pad the same tokens to different sizes.


def check_draft(spec: ModelSpec, draft: ModelSpec) -> None:
    if abs(draft.vocab_size - spec.vocab_size) > _VOCABULARY_PADDING:
        raise StartupError(f"--draft has a vocabulary of {draft.vocab_size} tokens, and the model of {spec.vocab_size}")
    if spec.long_rope_after and not draft.long_rope_after:
        raise StartupError("the model switches to long RoPE frequencies, so --draft must have them too")


def check_rank_count(spec: ModelSpec, ranks: int) -> None:
    heads = min(layer.attention.query_heads for layer in spec.layers)
    if ranks > heads:
        raise StartupError(f"--gpus {ranks} exceeds the model's {heads} query heads")
    narrowest = min(spec.vocab_size, *(layer.mlp.intermediate for layer in spec.layers))
    if not Shard(ranks - 1, ranks).width(narrowest):
        raise StartupError(f"--gpus {ranks} is too many for an MLP or vocabulary of width {narrowest}")
