"""Qwen3."""

from dataclasses import replace

from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.families.qwen import Qwen


class Qwen3(Qwen):
    model_types = ("qwen3",)
    architectures = ("Qwen3ForCausalLM",)

    head_dim: Count | None = 128
    attention_bias: bool = False

    def attention(self, index: int, where: str) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().attention(index, where), bias=bias, output_bias=bias, head_norms=True)
