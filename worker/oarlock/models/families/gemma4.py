"""Gemma 4's text models."""

from dataclasses import replace
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from oarlock.core.errors import CheckpointError
from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.experts import NormedExpertsSpec, RouterSpec
from oarlock.models.blocks.layer_inputs import LayerInputMixerSpec, LayerInputSpec
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.families.family import LayerCount, Natural
from oarlock.models.families.gemma import Gemma, ropes_by_layer_type
from oarlock.models.spec import DType, LayerSpec, ModelSpec


class _LayerKeys(Struct, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class _Gemma4(Gemma):
    vocab_size: Count = 262144
    num_hidden_layers: LayerCount = 30
    use_bidirectional_attention: Literal["vision"] | None = None  # Among image tokens only.
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Natural = 0
    use_double_wide_mlp: bool = False
    per_layer_config: dict[str, _LayerKeys] | UnsetType | None = UNSET
    # The older way to say per_layer_config.
    global_head_dim: Count | None = 512
    num_global_key_value_heads: Count | None = None

    def layer(self, index: int, where: str) -> LayerSpec:
        *others, last = *super().layer(index, where), *self.further_blocks(where)
        return *others, replace(last, scalar="layer_scalar")

    def further_blocks(self, where: str) -> LayerSpec:
        return ()

    def attention(self, index: int, where: str) -> AttentionSpec:
        own = replace(super().attention(index, where), scale=1.0, value_norm=True)
        if index < self._first_sharing_layer:
            return replace(own, keys_as_values=self.attention_k_eq_v and self.layer_type(index) == "full_attention")
        alike = [each for each in range(self._first_sharing_layer) if self.layer_type(each) == self.layer_type(index)]
        if not alike or self.kv_shape(alike[-1], where) != self.kv_shape(index, where):
            raise CheckpointError(f"{where}: num_kv_shared_layers leaves layer {index} no like layer to share with")
        return replace(own, kv_layer=alike[-1])

    def mlp(self, index: int, where: str) -> MlpSpec:
        doubled = self.use_double_wide_mlp and index >= self._first_sharing_layer
        return replace(super().mlp(index, where), intermediate=self.intermediate_size * (2 if doubled else 1))

    def kv_shape(self, index: int, where: str) -> tuple[int | None, int | None]:
        keys = _LayerKeys()
        if self.per_layer_config is UNSET and self.layer_type(index) == "full_attention":
            keys = _LayerKeys(self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None)
        for number, given in (self.per_layer_config or {}).items():
            if not number.isdecimal() or int(number) >= self.num_hidden_layers:
                raise CheckpointError(f"{where}: per_layer_config names {number!r}, which is not a layer")
            if int(number) == index:  # Numbers may have leading zeros.
                keys = given
        return keys.num_key_value_heads or self.num_key_value_heads, keys.head_dim or self.head_dim

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def layer_type(self, index: int) -> str:
        """transformers gives the last layer full attention, whatever layer_types says."""
        return "full_attention" if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def rope_keys(self, layer_type: str, where: str) -> dict[str, Any]:
        default = {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
        }
        own = ropes_by_layer_type(self.rope_scaling or self.rope_parameters or default, where).get(layer_type)
        if own is None:
            raise CheckpointError(f"{where}: rope_parameters has nothing for {layer_type}")
        return self.given("partial_rotary_factor", "rope_theta") | own

    @property
    def _first_sharing_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers


class Gemma4(_Gemma4):
    model_types = ("gemma4_text",)
    wrapper_types = ("gemma4",)
    architectures = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")

    sliding_window: Count | None = 512
    hidden_size_per_layer_input: Natural | None = 256
    vocab_size_per_layer_input: Natural = 262144
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def spec(self, dtype: DType, where: str) -> ModelSpec:
        spec = super().spec(dtype, where)
        width, rows = self.hidden_size_per_layer_input, self.vocab_size_per_layer_input
        if not width:
            return spec
        if rows < self.vocab_size:
            raise CheckpointError(f"{where}: vocab_size_per_layer_input {rows} is below vocab_size {self.vocab_size}")
        return replace(spec, layer_inputs=LayerInputSpec(width, rows))

    def experts(self, index: int, where: str) -> NormedExpertsSpec | None:
        if not self.enable_moe_block:
            return None
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise CheckpointError(
                f"{where}: enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        mlp = self.mlp(index, where)
        return NormedExpertsSpec(
            RouterSpec(
                self.num_experts, self.top_k_experts, module="router.proj", expert_scales="router.per_expert_scale"
            ),
            self.moe_intermediate_size,
            mlp.activation,
            module="experts",
            shared=mlp,
            norm=mlp.norm,
            post_norm=mlp.post_norm,
            router_gain="router.scale",
            routed_norm="pre_feedforward_layernorm_2",
            routed_post_norm="post_feedforward_layernorm_2",
            shared_post_norm="post_feedforward_layernorm_1",
        )

    def further_blocks(self, where: str) -> LayerSpec:
        width = self.hidden_size_per_layer_input
        return (LayerInputMixerSpec(width, self.activation(where)),) if width else ()


class Gemma4Unified(_Gemma4):
    model_types = ("gemma4_unified_text",)
    wrapper_types = ("gemma4_unified",)
    architectures = ("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")

    max_position_embeddings: Count = 262144
    sliding_window: Count | None = 1024
