"""Qwen3-MoE, and the text model of Qwen3-VL-MoE."""

from dataclasses import replace

from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.experts import ExpertsSpec
from oarlock.models.families.family import Natural
from oarlock.models.families.qwen_moe import QwenMoe


class _Qwen3Moe(QwenMoe):
    attention_bias: bool = False
    layer_types: None = None  # In transformers, the window is on every layer or on none.

    def attention(self, index: int, where: str) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().attention(index, where), bias=bias, output_bias=bias, head_norms=True)

    def slides_by_default(self, index: int) -> bool:
        return self.window() is not None


class Qwen3Moe(_Qwen3Moe):
    model_types = ("qwen3_moe",)
    architectures = ("Qwen3MoeForCausalLM",)

    intermediate_size: Count = 6144
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = 4
    moe_intermediate_size: Count = 768
    num_experts: Natural = 128
    num_experts_per_tok: Count = 8


class Qwen3VlMoe(_Qwen3Moe):
    model_types = ("qwen3_vl_moe_text",)
    wrapper_types = ("qwen3_vl_moe",)
    architectures = ("Qwen3VLMoeForConditionalGeneration",)

    max_position_embeddings: Count = 128000
    rope_theta: float | None = 5e5

    def experts(self, index: int, where: str) -> ExpertsSpec | None:
        """transformers renormalizes, whatever norm_topk_prob says."""
        own = super().experts(index, where)
        return own and replace(own, router=replace(own.router, renormalize=True))

    def window(self) -> None:
        return None
