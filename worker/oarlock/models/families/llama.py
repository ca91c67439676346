"""Llama and Mistral."""

from dataclasses import replace

from oarlock.core.settings import Count
from oarlock.models.families.family import Family
from oarlock.models.spec import AttentionSpec, MlpSpec


class Llama(Family):
    architectures = ("LlamaForCausalLM",)

    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, index: int, where: str) -> AttentionSpec:
        return replace(super().attention(index, where), bias=self.attention_bias, output_bias=self.attention_bias)

    def mlp(self, index: int, where: str) -> MlpSpec:
        return replace(super().mlp(index, where), bias=self.mlp_bias)


class Mistral(Family):
    """With layer_types, transformers calls it Ministral."""

    architectures = ("MistralForCausalLM", "MinistralForCausalLM")

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096

    def window(self) -> int | None:
        return self.sliding_window
