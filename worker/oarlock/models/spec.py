"""What a decoder computes, apart from its weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar

from oarlock.core.cache import CacheSpec
from oarlock.models.blocks.block import BlockSpec, Cost
from oarlock.models.blocks.layer_inputs import LayerInputSpec
from oarlock.models.sharding import Shard
from oarlock.models.tensors import Linears, LinearSpec, Vectors, norm_weight

DType = Literal["bfloat16", "float16"]
LayerSpec = tuple[BlockSpec, ...]

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens", "lm_head", "model.norm"

B = TypeVar("B", bound=BlockSpec)


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}."


@dataclass(frozen=True)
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
    layer_inputs: LayerInputSpec | None = None
    long_rope_after: int | None = None  # A length in tokens.
    draft_layers: int = 0  # A checkpoint may have so many after the last, which predict further tokens.

    @property
    def all_blocks(self) -> list[BlockSpec]:
        return [block for layer in self.layers for block in layer]

    def blocks(self, kind: type[B]) -> list[B]:
        return [block for block in self.all_blocks if isinstance(block, kind)]

    def linears(self, shard: Shard) -> Linears:
        """Those outside the layers."""
        ids = shard.width(self.vocab_size)
        table = LinearSpec(EMBEDDING, self.vocab_size, self.hidden, rows=ids, adaptable=False, quantized=False)
        others = self.layer_inputs.linears(self.hidden, len(self.layers), shard) if self.layer_inputs else {}
        return {"embedding": table, "head": replace(table, name=HEAD)} | others

    def vectors(self) -> Vectors:
        """Those outside the layers."""
        others = self.layer_inputs.vectors() if self.layer_inputs else {}
        return {"norm": norm_weight(FINAL_NORM, self.hidden)} | others

    @cached_property
    def modules(self) -> dict[str, LinearSpec]:
        """Every linear module, unsharded, by its full name."""
        linears = list(self.linears(Shard()).values())
        for index, layer in enumerate(self.layers):
            for block in layer:
                linears += (each.under(layer_prefix(index)) for each in block.linears(self.hidden, Shard()).values())
        return {linear.name: linear for linear in linears}

    @property
    def cost(self) -> Cost:
        """Of the layers."""
        costs = [block.cost(self.hidden) for block in self.all_blocks]
        return Cost(sum(cost.token_macs for cost in costs), sum(cost.context_macs for cost in costs))

    def caches(self, shard: Shard, itemsize: int) -> dict[int, CacheSpec]:
        """By layer, for those that have their own."""
        caches = ((index, block.cache(shard, itemsize)) for index, layer in enumerate(self.layers) for block in layer)
        return {index: cache for index, cache in caches if cache is not None}
