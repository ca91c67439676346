"""What Qwen's mixtures of experts share."""

from dataclasses import replace

from oarlock.core.settings import Count
from oarlock.models.blocks.experts import ExpertsSpec, RouterSpec
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.families.family import LayerCount, Natural
from oarlock.models.families.qwen import Qwen


class QwenMoe(Qwen):
    hidden_size: Count = 2048
    intermediate_size: Count = 5632
    num_hidden_layers: LayerCount = 24
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 16
    moe_intermediate_size: Count = 1408
    num_experts: Natural = 60
    num_local_experts: Natural | None = None  # The newer name of num_experts.
    num_experts_per_tok: Count = 4
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def experts(self, index: int, where: str) -> ExpertsSpec | None:
        count = self.num_experts if self.num_local_experts is None else self.num_local_experts
        if not count or not is_sparse(index, self.decoder_sparse_step, self.mlp_only_layers):
            return None
        router = RouterSpec(count, self.num_experts_per_tok, renormalize=self.norm_topk_prob)
        return ExpertsSpec(router, self.moe_intermediate_size, self.activation(where))


def is_sparse(index: int, step: int, dense_layers: list[int] | None) -> bool:
    return (index + 1) % step == 0 and index not in (dense_layers or ())


def with_gated_shared_expert(experts: ExpertsSpec, width: int) -> ExpertsSpec:
    shared = MlpSpec(width, experts.activation, module="mlp.shared_expert")
    return replace(experts, shared=shared, shared_gate="mlp.shared_expert_gate")
