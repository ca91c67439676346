"""Qwen1.5-MoE and Qwen2-MoE."""

from dataclasses import replace

from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.experts import ExpertsSpec
from oarlock.models.families.family import Natural
from oarlock.models.families.qwen_moe import QwenMoe, with_gated_shared_expert


class Qwen2Moe(QwenMoe):
    model_types = ("qwen2_moe",)
    architectures = ("Qwen2MoeForCausalLM",)

    shared_expert_intermediate_size: Count = 5632
    qkv_bias: bool = True
    sliding_window: Natural | None = 4096  # transformers saves 0 for none.

    def attention(self, index: int, where: str) -> AttentionSpec:
        return replace(super().attention(index, where), bias=self.qkv_bias)

    def experts(self, index: int, where: str) -> ExpertsSpec | None:
        routed = super().experts(index, where)
        return routed and with_gated_shared_expert(routed, self.shared_expert_intermediate_size)

    def window(self) -> int | None:
        return super().window() or None

    def slides_by_default(self, index: int) -> bool:
        return self.use_sliding_window and index % 2 == 0 and index < self.max_window_layers
