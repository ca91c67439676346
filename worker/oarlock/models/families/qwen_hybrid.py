"""What Qwen3-Next and Qwen3.5 share: Gated DeltaNet in most layers, and gated attention in the others."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from oarlock.core.errors import CheckpointError
from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.delta_net import DeltaNetSpec
from oarlock.models.families.family import Family
from oarlock.models.fields import unsupported
from oarlock.models.spec import DType, LayerSpec, ModelSpec

_HeadDim = Annotated[int, Meta(ge=4, le=1024, multiple_of=4)]


class QwenHybrid(Family):
    known_layer_types = ("full_attention", "linear_attention")
    partial_rope = True
    grouped_projections: ClassVar[bool] = False

    vocab_size: Count = 248320
    intermediate_size: Count = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=16)] = 4
    linear_key_head_dim: _HeadDim = 128
    linear_value_head_dim: _HeadDim = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    # transformers computes with these values whatever the keys say, and other libraries do not.
    attn_output_gate: bool = True
    output_gate_type: Literal["silu", "swish"] | None = None

    def spec(self, dtype: DType, where: str) -> ModelSpec:
        if not self.attn_output_gate:
            raise unsupported(where, "attn_output_gate", False, [True])
        if self.activation(where) != "silu":  # It follows the convolution too.
            raise unsupported(where, "hidden_act", self.hidden_act, ["silu", "swish"])
        return replace(super().spec(dtype, where), norm_offset=1.0)

    def layer(self, index: int, where: str) -> LayerSpec:
        attention, mlp = super().layer(index, where)
        return self._delta_net(where) if self.layer_type(index) == "linear_attention" else attention, mlp

    def attention(self, index: int, where: str) -> AttentionSpec:
        own, bias = super().attention(index, where), self.attention_bias
        return replace(own, bias=bias, output_bias=bias, head_norms=True, output_gate=True)

    def layer_type(self, index: int) -> str:
        if self.layer_types is not None:
            return self.layer_types[index]
        return "linear_attention" if (index + 1) % self.full_attention_interval else "full_attention"

    def _delta_net(self, where: str) -> DeltaNetSpec:
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        if values % keys:
            raise CheckpointError(f"{where}: linear_num_key_heads {keys} does not divide the {values} value heads")
        dims = self.linear_key_head_dim, self.linear_value_head_dim
        return DeltaNetSpec(keys, values, *dims, self.linear_conv_kernel_dim, grouped=self.grouped_projections)
