"""What Gemma 3 and Gemma 4 share."""

from dataclasses import replace
from typing import Any

from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.families.family import Family
from oarlock.models.fields import Positive, parse, unsupported
from oarlock.models.spec import DType, ModelSpec

_RopesByLayerType = dict[str, dict[str, Any] | None]


class Gemma(Family):
    activation_key = "hidden_activation"

    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: Count | None = 4096
    final_logit_softcapping: Positive | None = None

    def spec(self, dtype: DType, where: str) -> ModelSpec:
        return replace(
            super().spec(dtype, where),
            embedding_scale=self.hidden_size**0.5,
            logit_softcap=self.final_logit_softcapping,
        )

    def attention(self, index: int, where: str) -> AttentionSpec:
        bias = self.attention_bias
        own = super().attention(index, where)
        return replace(own, bias=bias, output_bias=bias, head_norms=True, post_norm="post_attention_layernorm")

    def mlp(self, index: int, where: str) -> MlpSpec:
        own = super().mlp(index, where)
        return replace(own, norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm")

    def window(self) -> int | None:
        return self.sliding_window


def ropes_by_layer_type(parameters: dict[str, Any], where: str) -> _RopesByLayerType:
    if others := parameters.keys() - Gemma.known_layer_types:
        raise unsupported(where, "rope_parameters key", min(others), Gemma.known_layer_types)
    return parse(parameters, _RopesByLayerType, f"{where}: rope_parameters")
