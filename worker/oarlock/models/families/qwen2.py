"""Qwen2 and Qwen2.5."""

from dataclasses import replace

from oarlock.models.families.qwen import Qwen
from oarlock.models.spec import AttentionSpec


class Qwen2(Qwen):
    architectures = ("Qwen2ForCausalLM",)

    def attention(self, index: int, where: str) -> AttentionSpec:
        return replace(super().attention(index, where), bias=True)
