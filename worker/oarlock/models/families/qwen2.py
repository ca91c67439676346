"""Qwen2 and Qwen2.5."""

from dataclasses import replace
from typing import ClassVar

from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.families.family import LayerCount, Natural
from oarlock.models.families.qwen import Qwen
from oarlock.models.fields import Positive


class Qwen2(Qwen):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    architectures: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM",)

    def attention(self, index: int, where: str) -> AttentionSpec:
        return replace(super().attention(index, where), bias=True)


class Qwen2Vl(Qwen2):
    """The text model of Qwen2-VL and Qwen2.5-VL."""

    model_types = ("qwen2_vl_text", "qwen2_5_vl_text")
    wrapper_types = ("qwen2_vl", "qwen2_5_vl")
    architectures = ("Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration")

    vocab_size: Count = 152064
    hidden_size: Count = 8192
    intermediate_size: Count = 29568
    num_hidden_layers: LayerCount = 80
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5
    max_window_layers: Natural = 80
    rope_theta: float | None = 1e6
