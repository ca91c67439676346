"""GLM-4.7-Flash."""

from typing import Literal

from oarlock.core.errors import CheckpointError
from oarlock.core.settings import Count
from oarlock.models.families.deepseek import Deepseek
from oarlock.models.families.family import LayerCount, Natural
from oarlock.models.fields import Positive


class Glm4MoeLite(Deepseek):
    model_types = ("glm4_moe_lite",)
    architectures = ("Glm4MoeLiteForCausalLM",)

    vocab_size: Count = 154880
    hidden_size: Count = 2048
    intermediate_size: Count = 10240
    num_hidden_layers: LayerCount = 47
    num_attention_heads: Count = 20
    max_position_embeddings: Count = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 768
    qk_nope_head_dim: Count = 192
    v_head_dim: Count = 256
    moe_intermediate_size: Count = 1536
    n_routed_experts: Count = 64
    num_experts_per_tok: Count = 4
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.8
    first_k_dense_replace: Natural = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    def is_sparse(self, index: int, where: str) -> bool:
        if self.mlp_layer_types is None:
            return super().is_sparse(index, where)
        if len(self.mlp_layer_types) != self.num_hidden_layers:
            raise CheckpointError(f"{where}: mlp_layer_types does not have num_hidden_layers entries")
        return self.mlp_layer_types[index] == "sparse"
