"""Latent attention, whose cache holds one short vector for a position, from which every head's key and value follow."""

from dataclasses import KW_ONLY, dataclass

from oarlock.core.cache import CacheSpec, KvSpec
from oarlock.models.blocks.block import BlockSpec, Cost
from oarlock.models.rope import RopeSpec
from oarlock.models.sharding import Shard, check_heads, head_elements
from oarlock.models.tensors import Linears, LinearSpec, Vectors, norm_weight


@dataclass(frozen=True)
class LatentAttentionSpec(BlockSpec):
    """A key is `nope_dim` elements made from the latent, and then rotary ones that all heads share."""

    heads: int
    query_rank: int | None  # Queries may be compressed too.
    latent_dim: int
    nope_dim: int
    value_dim: int
    scale: float
    rope: RopeSpec
    _: KW_ONLY
    module: str = "self_attn"
    norm: str | None = "input_layernorm"
    interleaved: bool = True  # RoPE pairs neighbouring elements.
    bias: bool = False  # On the compressions and the output.
    eps: float = 1e-6  # Of the two inner norms.

    @property
    def rope_dim(self) -> int:
        return self.rope.pairing_dim

    def linears(self, hidden: int, shard: Shard) -> Linears:
        module, ours = self.module, shard.share(self.heads)

        def by_head(name: str, dim: int, inputs: int, input_id: int) -> LinearSpec:
            return LinearSpec(f"{module}.{name}", self.heads * dim, inputs, head_elements(ours, dim), input_id=input_id)

        key_dim, columns = self.nope_dim + self.rope_dim, head_elements(ours, self.value_dim)
        queries = {"q": by_head("q_proj", key_dim, hidden, 0)}
        if self.query_rank:
            compress = LinearSpec(f"{module}.q_a_proj", self.query_rank, hidden, bias=self.bias)
            queries = {"q_a": compress, "q": by_head("q_b_proj", key_dim, self.query_rank, 2)}
        width = self.heads * self.value_dim
        return queries | {
            "kv_a": LinearSpec(f"{module}.kv_a_proj_with_mqa", self.latent_dim + self.rope_dim, hidden, bias=self.bias),
            "kv_b": by_head("kv_b_proj", self.nope_dim + self.value_dim, self.latent_dim, 3),
            "o": LinearSpec(f"{module}.o_proj", hidden, width, columns=columns, bias=self.bias, input_id=1),
        }

    def vectors(self, hidden: int, shard: Shard) -> Vectors:
        widths = {"q_a_layernorm": self.query_rank, "kv_a_layernorm": self.latent_dim}
        own = {name: norm_weight(f"{self.module}.{name}", width) for name, width in widths.items() if width}
        return super().vectors(hidden, shard) | own

    def check_ranks(self, ranks: int) -> None:
        check_heads(self.heads, ranks)

    def cost(self, hidden: int) -> Cost:
        return super().cost(hidden)._replace(context_macs=self.heads * (self.nope_dim + self.rope_dim + self.value_dim))

    def cache(self, shard: Shard, itemsize: int) -> CacheSpec:
        """Every rank has all of it."""
        return KvSpec(1, (self.rope_dim, self.latent_dim), itemsize)
