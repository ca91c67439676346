"""Qwen3-Next."""

from oarlock.core.settings import Count
from oarlock.models.blocks.experts import ExpertsSpec, RouterSpec
from oarlock.models.families.family import LayerCount, Natural
from oarlock.models.families.qwen_hybrid import QwenHybrid
from oarlock.models.families.qwen_moe import is_sparse, with_gated_shared_expert


class Qwen3Next(QwenHybrid):
    model_types = ("qwen3_next",)
    architectures = ("Qwen3NextForCausalLM",)
    grouped_projections = True

    vocab_size: Count = 151936
    hidden_size: Count = 2048
    intermediate_size: Count = 5632
    num_hidden_layers: LayerCount = 48
    num_key_value_heads: Count | None = 2
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    num_experts: Natural = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def experts(self, index: int, where: str) -> ExpertsSpec | None:
        if not self.num_experts or not is_sparse(index, self.decoder_sparse_step, self.mlp_only_layers):
            return None
        router = RouterSpec(self.num_experts, self.num_experts_per_tok, renormalize=self.norm_topk_prob)
        routed = ExpertsSpec(router, self.moe_intermediate_size)
        return with_gated_shared_expert(routed, self.shared_expert_intermediate_size)
