"""The keys that all families share, and the spec that they describe."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from oarlock.core.errors import CheckpointError
from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.block import Activation
from oarlock.models.blocks.experts import ExpertsSpec
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.fields import Positive, unsupported
from oarlock.models.rope import RopeKeys, parse_rope, rope_spec
from oarlock.models.spec import DType, LayerSpec, ModelSpec

LayerCount = Annotated[int, Meta(ge=1, le=4096)]
Natural = Annotated[int, Meta(ge=0, le=2**31 - 1)]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


class Family(Struct, kw_only=True):
    """Fields are keys of config.json. A family adds its own, changes defaults, and extends the methods."""

    model_types: ClassVar[tuple[str, ...]] = ()
    wrapper_types: ClassVar[tuple[str, ...]] = ()  # Multimodal model types whose text_config is of this family.
    architectures: ClassVar[tuple[str, ...]]
    known_layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    activation_key: ClassVar[str] = "hidden_act"
    partial_rope: ClassVar[bool] = False

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    layer_types: list[str] | None = None
    rope_parameters: dict[str, Any] | None = None
    # The older homes of what is now in rope_parameters.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Count | None = None

    def spec(self, dtype: DType, where: str) -> ModelSpec:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise CheckpointError(f"{where}: layer_types does not have num_hidden_layers entries")
        if unknown := set(self.layer_types or ()).difference(self.known_layer_types):
            raise unsupported(where, "layer_types", min(unknown), self.known_layer_types)
        indices = range(self.num_hidden_layers)
        ropes = [self._rope(layer_type, where) for layer_type in set(map(self.layer_type, indices))]
        thresholds = {rope.original_max_position_embeddings for rope in ropes if rope.switches}
        if len(thresholds) > 1:
            raise CheckpointError(f"{where}: longrope needs one original_max_position_embeddings for all layers")
        spec = ModelSpec(
            vocab_size=self.vocab_size,
            hidden=self.hidden_size,
            layers=tuple(self.layer(index, where) for index in indices),
            norm_eps=self.rms_norm_eps,
            max_context=self.max_position_embeddings,
            tied_head=self.tie_word_embeddings,
            dtype=dtype,
            long_rope_after=min(thresholds, default=None),
        )
        for block in spec.blocks(ExpertsSpec):
            block.router.check(where)
        return spec

    def layer(self, index: int, where: str) -> LayerSpec:
        """Its blocks, in order. Each has Llama's tensor names until a family gives others."""
        return self.attention(index, where), self.experts(index, where) or self.mlp(index, where)

    def attention(self, index: int, where: str) -> AttentionSpec:
        heads, (kv_heads, head_dim) = self.num_attention_heads, self.kv_shape(index, where)
        if heads % (kv_heads := kv_heads or heads):
            raise CheckpointError(f"{where}: num_key_value_heads {kv_heads} does not divide the {heads} query heads")
        if head_dim is None and self.hidden_size % heads:
            raise CheckpointError(f"{where}: {heads} attention heads do not divide hidden_size {self.hidden_size}")
        head_dim = head_dim or self.hidden_size // heads
        if head_dim % 2 or head_dim > 4096:
            raise CheckpointError(f"{where}: head_dim {head_dim} must be even and at most 4096")
        rope = rope_spec(self._rope(self.layer_type(index), where), head_dim, where)
        return AttentionSpec(
            heads, kv_heads, head_dim, head_dim, head_dim**-0.5, rope, window=self._layer_window(index, where)
        )

    def mlp(self, index: int, where: str) -> MlpSpec:
        return MlpSpec(self.intermediate_size, self.activation(where))

    def experts(self, index: int, where: str) -> ExpertsSpec | None:
        """In place of the MLP, in a sparse layer."""
        return None

    def activation(self, where: str) -> Activation:
        if (name := getattr(self, self.activation_key)) not in _ACTIVATIONS:
            raise unsupported(where, self.activation_key, name, _ACTIVATIONS)
        return _ACTIVATIONS[name]

    def kv_shape(self, index: int, where: str) -> tuple[int | None, int | None]:
        """A layer's num_key_value_heads and head_dim."""
        return self.num_key_value_heads, self.head_dim

    def window(self) -> int | None:
        return None

    def slides_by_default(self, index: int) -> bool:
        return self.window() is not None

    def layer_type(self, index: int) -> str:
        if self.layer_types is not None:
            return self.layer_types[index]
        return "sliding_attention" if self.slides_by_default(index) else "full_attention"

    def rope_keys(self, layer_type: str, where: str) -> dict[str, Any]:
        """Where the old and the new keys disagree, the one that transformers reads wins."""
        return (
            self.given("rope_theta", "partial_rotary_factor")
            | (self.rope_scaling or self.rope_parameters or {})
            | self.given("original_max_position_embeddings")
        )

    def given(self, *keys: str) -> dict[str, Any]:
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}

    def _rope(self, layer_type: str, where: str) -> RopeKeys:
        return parse_rope(self.rope_keys(layer_type, where), self.max_position_embeddings, self.partial_rope, where)

    def _layer_window(self, index: int, where: str) -> int | None:
        if self.layer_type(index) != "sliding_attention":
            return None
        if (window := self.window()) is None:
            raise CheckpointError(f"{where}: layer {index} has sliding_attention, but no sliding_window is in use")
        return window if window < self.max_position_embeddings else None
