"""Gemma 4's small embedding for each layer, and the block that mixes it in."""

from dataclasses import KW_ONLY, dataclass

from oarlock.models.blocks.block import Activation, BlockSpec
from oarlock.models.sharding import Shard
from oarlock.models.tensors import Linears, LinearSpec, Vectors, norm_weight


@dataclass(frozen=True, slots=True)
class LayerInputSpec:
    """The embeddings of all layers, which are computed once, before the first."""

    width: int
    vocab_size: int

    def linears(self, hidden: int, layers: int, shard: Shard) -> Linears:
        width, ids = layers * self.width, shard.width(self.vocab_size)
        return {
            "layer_embedding": _plain("model.embed_tokens_per_layer", self.vocab_size, width, ids),
            "layer_projection": _plain("model.per_layer_model_projection", width, hidden),
        }

    def vectors(self) -> Vectors:
        return {"layer_norm": norm_weight("model.per_layer_projection_norm", self.width)}


@dataclass(frozen=True)
class LayerInputMixerSpec(BlockSpec):
    replicated = True

    width: int
    activation: Activation
    _: KW_ONLY
    post_norm: str | None = "post_per_layer_input_norm"

    def linears(self, hidden: int, shard: Shard) -> Linears:
        return {
            "gate": _plain("per_layer_input_gate", self.width, hidden),
            "output": _plain("per_layer_projection", hidden, self.width),
        }

    def check_ranks(self, ranks: int) -> None:
        """Every rank has all of the block, so any count will do."""


def _plain(name: str, outputs: int, inputs: int, rows: range | None = None) -> LinearSpec:
    return LinearSpec(name, outputs, inputs, rows, adaptable=False, quantized=False)
