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


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    rope: RopeSpec
    bias: bool = False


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
class ModelSpec:
    vocab_size: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    max_context: int
    tied_head: bool
    dtype: DType  # Of activations and the KV cache on a GPU.
