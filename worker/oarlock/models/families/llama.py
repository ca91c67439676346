"""Llama 2 and 3."""

from dataclasses import replace

from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.families.family import Family


class Llama(Family):
    model_types = ("llama",)
    architectures = ("LlamaForCausalLM",)

    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, index: int, where: str) -> AttentionSpec:
        return replace(super().attention(index, where), bias=self.attention_bias, output_bias=self.attention_bias)

    def mlp(self, index: int, where: str) -> MlpSpec:
        return replace(super().mlp(index, where), bias=self.mlp_bias)
