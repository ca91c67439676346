"""Qwen2 and Qwen2.5."""

from dataclasses import replace

from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.families.qwen import Qwen


class Qwen2(Qwen):
    model_types = ("qwen2",)
    architectures = ("Qwen2ForCausalLM",)

    def attention(self, index: int, where: str) -> AttentionSpec:
        return replace(super().attention(index, where), bias=True)
