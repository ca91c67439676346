"""gpt-oss."""

from dataclasses import replace
from typing import Any

from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.experts import ExpertsSpec, RouterSpec
from oarlock.models.families.family import Family, LayerCount
from oarlock.models.fields import Positive

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Family):
    model_types = ("gpt_oss",)
    architectures = ("GptOssForCausalLM",)

    vocab_size: Count = 201088
    hidden_size: Count = 2880
    intermediate_size: Count = 2880
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Count = 64
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: float | None = 150000.0
    sliding_window: Count | None = 128
    attention_bias: bool = True
    num_local_experts: Count = 128
    num_experts: Count | None = None  # Another name for it.
    num_experts_per_tok: Count = 4
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702

    def attention(self, index: int, where: str) -> AttentionSpec:
        bias = self.attention_bias
        return replace(super().attention(index, where), bias=bias, output_bias=bias, sinks=True)

    def experts(self, index: int, where: str) -> ExpertsSpec:
        count, clamp = self.num_experts or self.num_local_experts, (self.swiglu_limit, self.swiglu_alpha)
        router = RouterSpec(count, self.num_experts_per_tok, bias=True, module="mlp.router")
        return ExpertsSpec(router, self.intermediate_size, bias=True, interleaved=True, clamp=clamp)

    def window(self) -> int | None:
        return self.sliding_window

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0

    def rope_keys(self, layer_type: str, where: str) -> dict[str, Any]:
        default = _YARN if self.rope_scaling is None and self.rope_parameters is None else {}
        return default | super().rope_keys(layer_type, where)
