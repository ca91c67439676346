"""GLM-4.5, 4.6 and 4.7."""

from dataclasses import replace

from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.families.deepseek_moe import DeepseekMoe
from oarlock.models.families.family import LayerCount, Natural
from oarlock.models.fields import Positive


class Glm4Moe(DeepseekMoe):
    model_types = ("glm4_moe",)
    architectures = ("Glm4MoeForCausalLM",)
    partial_rope = True

    vocab_size: Count = 151552
    intermediate_size: Count = 10944
    num_hidden_layers: LayerCount = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    moe_intermediate_size: Count = 1408
    n_routed_experts: Count = 128
    n_group: Count | None = 1
    topk_group: Count | None = 1
    routed_scaling_factor: Positive = 1.0
    first_k_dense_replace: Natural = 1

    def attention(self, index: int, where: str) -> AttentionSpec:
        return replace(super().attention(index, where), bias=self.attention_bias, head_norms=self.use_qk_norm)
