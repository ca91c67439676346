"""What a decoder computes, apart from its weights."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]
DType = Literal["bfloat16", "float16"]


@dataclass(frozen=True, slots=True)
class RopeSpec:
    """Element i of a head pairs with i + pairing_dim / 2; the first len(frequencies) pairs turn."""

    pairing_dim: int
    frequencies: tuple[float, ...]  # Radians a position, after any scaling.
    magnitude: float = 1.0  # Multiplies cosine and sine.
    long_frequencies: tuple[float, ...] | None = None  # For a whole sequence, once it passes ModelSpec.long_rope_after.


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    rope: RopeSpec
    bias: bool = False  # On Q, K and V.
    output_bias: bool = False
    window: int | None = None  # How many positions a token sees, its own included.
    softcap: float | None = None  # Scaled scores become softcap * tanh(score / softcap).
    head_norms: bool = False  # An RMSNorm with a weight over each head of Q and of K.
    value_norm: bool = False  # One without a weight over each head of V.
    keys_as_values: bool = False  # V is K's projection, before its norm and RoPE.
    kv_layer: int | None = None  # An earlier layer whose keys and values this one reads, having none of its own.


@dataclass(frozen=True, slots=True)
class MlpSpec:
    intermediate: int
    activation: Activation = "silu"
    bias: bool = False


@dataclass(frozen=True, slots=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec


@dataclass(frozen=True, slots=True)
class LayerInputSpec:
    """Each token has a small embedding for every layer, which a third block of that layer mixes in."""

    width: int
    vocab_size: int
    activation: Activation


@dataclass(frozen=True, slots=True)
class ModelSpec:
    vocab_size: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    max_context: int
    tied_head: bool
    dtype: DType  # Of activations and the KV cache on a GPU.
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    norm_offset: float = 0.0  # Added to the weight of every RMSNorm.
    output_norms: bool = False  # Each block's output is normed before it joins the residual.
    layer_scalars: bool = False  # The residual is multiplied by a stored number after each layer.
    layer_inputs: LayerInputSpec | None = None
    long_rope_after: int | None = None  # A length in tokens.
