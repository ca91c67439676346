"""Ministral 3 and Devstral 2."""

from dataclasses import replace
from typing import Any

from msgspec import Struct

from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec, QueryGrowth
from oarlock.models.families.family import Family, LayerCount
from oarlock.models.fields import Positive, parse

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class _GrowthKeys(Struct):
    llama_4_scaling_beta: float | None = None
    original_max_position_embeddings: Count | None = None


class Ministral3(Family):
    model_types = ("ministral3",)
    architectures = ("Ministral3ForCausalLM",)

    vocab_size: Count = 131072
    intermediate_size: Count = 14336
    num_hidden_layers: LayerCount = 34
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None
    layer_types: None = None  # In transformers, the window is on every layer or on none.

    def attention(self, index: int, where: str) -> AttentionSpec:
        keys = parse(self._all_rope_keys(where), _GrowthKeys, where)
        beta, period = keys.llama_4_scaling_beta, keys.original_max_position_embeddings or self.max_position_embeddings
        return replace(super().attention(index, where), query_growth=QueryGrowth(beta, period) if beta else None)

    def window(self) -> int | None:
        return self.sliding_window

    def rope_keys(self, layer_type: str, where: str) -> dict[str, Any]:
        return self._all_rope_keys(where) | {"llama_4_scaling_beta": None}

    def _all_rope_keys(self, where: str) -> dict[str, Any]:
        keys = super().rope_keys("full_attention", where)
        return keys | _DEFAULT_ROPE if self.rope_parameters is None and not self.rope_scaling else keys
