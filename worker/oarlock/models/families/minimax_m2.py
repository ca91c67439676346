"""MiniMax-M2."""

from dataclasses import replace
from typing import Any, Literal

from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.experts import ExpertsSpec, RouterSpec
from oarlock.models.families.family import Family, LayerCount


class MinimaxM2(Family):
    model_types = ("minimax_m2",)
    architectures = ("MiniMaxM2ForCausalLM",)
    partial_rope = True

    vocab_size: Count = 200064
    hidden_size: Count = 3072
    intermediate_size: Count = 1536
    num_hidden_layers: LayerCount = 62
    num_attention_heads: Count = 48
    num_key_value_heads: Count | None = 8
    head_dim: Count = 128
    max_position_embeddings: Count = 196608
    layer_types: None = None
    rope_theta: float | None = 5e6
    rotary_dim: Count | None = None
    num_local_experts: Count = 256
    num_experts: Count | None = None  # Another name for it.
    num_experts_per_tok: Count = 8
    # The publisher's own code reads these, and transformers does not. With other values the two would differ.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    qk_norm_type: Literal["per_layer"] = "per_layer"
    shared_intermediate_size: Literal[0] = 0
    attn_type_list: list[Literal[1]] | None = None

    def attention(self, index: int, where: str) -> AttentionSpec:
        return replace(super().attention(index, where), norms_across_heads=True)

    def experts(self, index: int, where: str) -> ExpertsSpec:
        router = RouterSpec(
            self.num_experts or self.num_local_experts,
            self.num_experts_per_tok,
            "sigmoid",
            module="block_sparse_moe.gate",
            selection_bias="block_sparse_moe.e_score_correction_bias",
        )
        return ExpertsSpec(router, self.intermediate_size, self.activation(where), module="block_sparse_moe.experts")

    def rope_keys(self, layer_type: str, where: str) -> dict[str, Any]:
        turned = {"partial_rotary_factor": self.rotary_dim / self.head_dim} if self.rotary_dim else {}
        return turned | super().rope_keys(layer_type, where)
