"""Qwen3."""

from dataclasses import replace

from oarlock.core.settings import Count
from oarlock.models.families.qwen import Qwen
from oarlock.models.spec import AttentionSpec


class Qwen3(Qwen):
    architectures = ("Qwen3ForCausalLM",)

    head_dim: Count | None = 128
    attention_bias: bool = False

    def attention(self, index: int, where: str) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().attention(index, where), bias=bias, output_bias=bias, head_norms=True)
