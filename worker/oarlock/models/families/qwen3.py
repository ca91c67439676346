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


class Qwen3Vl(Qwen3):
    """The text model of Qwen3-VL."""

    model_types = ("qwen3_vl_text",)
    wrapper_types = ("qwen3_vl",)
    architectures = ("Qwen3VLForConditionalGeneration",)
    known_layer_types = ("full_attention",)

    max_position_embeddings: Count = 128000
    rope_theta: float | None = 5e5

    def window(self) -> int | None:
        return None
