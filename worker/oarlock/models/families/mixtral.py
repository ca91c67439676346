"""Mixtral."""

from oarlock.core.settings import Count
from oarlock.models.blocks.experts import ExpertsSpec, RouterSpec
from oarlock.models.families.family import Family
from oarlock.models.fields import Positive


class Mixtral(Family):
    model_types = ("mixtral",)
    architectures = ("MixtralForCausalLM",)

    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: float | None = 1e6
    sliding_window: Count | None = None
    layer_types: None = None  # In transformers, the window is on every layer or on none.
    num_local_experts: Count = 8
    num_experts: Count | None = None  # Another name for it.
    num_experts_per_tok: Count = 2

    def window(self) -> int | None:
        return self.sliding_window

    def experts(self, index: int, where: str) -> ExpertsSpec:
        count = self.num_experts or self.num_local_experts
        router = RouterSpec(count, self.num_experts_per_tok, module="block_sparse_moe.gate")
        return ExpertsSpec(router, self.intermediate_size, self.activation(where), module="block_sparse_moe.experts")
