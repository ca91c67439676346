"""Phi-3 and Phi-4."""

from typing import Any

from oarlock.core.settings import Count
from oarlock.models.families.family import Family
from oarlock.models.fields import Positive


class Phi3(Family):
    model_types = ("phi3",)
    architectures = ("Phi3ForCausalLM",)
    partial_rope = True

    vocab_size: Count = 32064
    hidden_size: Count = 3072
    intermediate_size: Count = 8192
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count | None = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None
    layer_types: None = None  # In transformers, the window is on every layer or on none.

    def window(self) -> int | None:
        return self.sliding_window

    def rope_keys(self, layer_type: str, where: str) -> dict[str, Any]:
        keys = super().rope_keys(layer_type, where)
        has_early_name = keys.get("rope_type", keys.get("type")) in ("su", "yarn")
        return keys | {"rope_type": "longrope"} if has_early_name else keys
