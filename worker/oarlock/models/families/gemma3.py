"""Gemma 3's text model."""

from dataclasses import replace
from typing import Any

from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.families.family import LayerCount
from oarlock.models.families.gemma import Gemma, ropes_by_layer_type
from oarlock.models.fields import Positive
from oarlock.models.spec import DType, ModelSpec


class Gemma3(Gemma):
    model_types = ("gemma3_text",)
    architectures = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")

    vocab_size: Count = 262208
    num_hidden_layers: LayerCount = 26
    query_pre_attn_scalar: Positive = 256
    sliding_window_pattern: Count = 6
    rope_theta: float | None = 1e6
    rope_local_base_freq: float = 1e4
    attn_logit_softcapping: float | None = None  # transformers reads it and never applies it.

    def spec(self, dtype: DType, where: str) -> ModelSpec:
        # Its activations overflow float16, which some quantization tools declare all the same.
        return replace(super().spec("bfloat16", where), norm_offset=1.0)

    def attention(self, index: int, where: str) -> AttentionSpec:
        return replace(super().attention(index, where), scale=self.query_pre_attn_scalar**-0.5)

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def rope_keys(self, layer_type: str, where: str) -> dict[str, Any]:
        own = ropes_by_layer_type(self.rope_parameters or {}, where).get(layer_type) or {"rope_type": "default"}
        if layer_type == "sliding_attention":
            return self.given("partial_rotary_factor") | {"rope_theta": self.rope_local_base_freq} | own
        return self.given("partial_rotary_factor", "rope_theta") | own | (self.rope_scaling or {})


class MultimodalGemma3(Gemma3):
    wrapper_types = ("gemma3",)

    def spec(self, dtype: DType, where: str) -> ModelSpec:
        return replace(super().spec(dtype, where), logit_softcap=None)  # Only transformers' text-only class caps.
