"""The text models with experts of Qwen3.5 and its successors."""

from oarlock.core.settings import Count
from oarlock.models.blocks.experts import ExpertsSpec, RouterSpec
from oarlock.models.families.family import LayerCount
from oarlock.models.families.qwen_hybrid import QwenHybrid
from oarlock.models.families.qwen_moe import with_gated_shared_expert


class Qwen35Moe(QwenHybrid):
    model_types = ("qwen3_5_moe_text",)
    wrapper_types = ("qwen3_5_moe",)
    architectures = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")

    hidden_size: Count = 2048
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: Count | None = 2
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Count = 256
    num_experts_per_tok: Count = 8

    def experts(self, index: int, where: str) -> ExpertsSpec:
        routed = ExpertsSpec(RouterSpec(self.num_experts, self.num_experts_per_tok), self.moe_intermediate_size)
        return with_gated_shared_expert(routed, self.shared_expert_intermediate_size)
