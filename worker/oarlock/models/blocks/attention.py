"""Grouped-query attention."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from oarlock.core.cache import CacheSpec, KvSpec
from oarlock.models.blocks.block import BlockSpec, Cost
from oarlock.models.rope import RopeSpec
from oarlock.models.sharding import HeadShard, Shard, check_heads, head_elements
from oarlock.models.tensors import Linears, LinearSpec, Vectors, VectorSpec, fusable, norm_weight

_SHORT_WINDOW = 4096  # Up to here, a window costs every token about the same.


class QueryGrowth(NamedTuple):
    """Queries are multiplied by 1 + beta * log(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True)
class AttentionSpec(BlockSpec):
    query_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    rope: RopeSpec
    _: KW_ONLY
    module: str = "self_attn"
    norm: str | None = "input_layernorm"
    bias: bool = False  # On Q, K and V.
    output_bias: bool = False
    window: int | None = None  # How many positions a token sees, its own included.
    softcap: float | None = None  # Scaled scores become softcap * tanh(score / softcap).
    head_norms: bool = False  # An RMSNorm with a weight over each head of Q and of K.
    norms_across_heads: bool = False  # One over all heads of Q at once, and one over all of K.
    sinks: bool = False  # Each head has a learned score that takes a share of its softmax.
    output_gate: bool = False  # Q's projection gives each head a gate too, whose sigmoid multiplies its output.
    query_growth: QueryGrowth | None = None
    bidirectional: bool = False  # A token sees its whole segment, in a step that has a `mask_id`.
    value_norm: bool = False  # One without a weight over each head of V.
    keys_as_values: bool = False  # V is K's projection, before its norm and RoPE.
    kv_layer: int | None = None  # An earlier layer whose keys and values this one reads, having none of its own.

    @property
    def projected(self) -> str:
        """Which of Q, K and V have a weight."""
        return "q" if self.kv_layer is not None else "qk" if self.keys_as_values else "qkv"

    def heads(self, shard: Shard) -> HeadShard:
        return shard.heads(self.query_heads, self.kv_heads)

    def linears(self, hidden: int, shard: Shard) -> Linears:
        def by_head(name: str, count: int, ours: range, dim: int) -> LinearSpec:
            return LinearSpec(f"{self.module}.{name}", count * dim, hidden, head_elements(ours, dim), bias=self.bias)

        heads = self.heads(shard)
        qkv = fusable(
            f"{self.module}.qkv_proj",
            q=by_head("q_proj", self.query_heads, heads.queries, self.key_dim + self.output_gate * self.value_dim),
            k=by_head("k_proj", self.kv_heads, heads.kv, self.key_dim),
            v=by_head("v_proj", self.kv_heads, heads.kv, self.value_dim),
        )
        width, ours = self.query_heads * self.value_dim, head_elements(heads.queries, self.value_dim)
        output = LinearSpec(f"{self.module}.o_proj", hidden, width, columns=ours, bias=self.output_bias, input_id=1)
        return {role: qkv[role] for role in self.projected} | {"o": output}

    def vectors(self, hidden: int, shard: Shard) -> Vectors:
        vectors, heads, dim = super().vectors(hidden, shard), self.heads(shard), self.key_dim
        sides = {"q": (self.query_heads, heads.queries), "k": (self.kv_heads, heads.kv)}
        for role in self.projected[:2]:
            name, (count, ours) = f"{self.module}.{role}_norm", sides[role]
            if self.head_norms:
                vectors[f"{role}_norm"] = norm_weight(name, dim)
            elif self.norms_across_heads:
                vectors[f"{role}_norm"] = VectorSpec(f"{name}.weight", count * dim, head_elements(ours, dim))
        if self.sinks:
            vectors["sinks"] = VectorSpec(f"{self.module}.sinks", self.query_heads, heads.queries, float32=True)
        return vectors

    def unused_modules(self) -> tuple[str, ...]:
        names = () if self.kv_layer is None else ("k_proj", "v_proj", "k_norm", "v_norm")
        return tuple(f"{self.module}.{name}" for name in names)

    def check_ranks(self, ranks: int) -> None:
        check_heads(self.query_heads, ranks)

    def cost(self, hidden: int) -> Cost:
        token_macs, position_macs = super().cost(hidden).token_macs, self.query_heads * (self.key_dim + self.value_dim)
        if self.window and self.window <= _SHORT_WINDOW:
            return Cost(token_macs + self.window * position_macs)
        return Cost(token_macs, position_macs)

    def cache(self, shard: Shard, itemsize: int) -> CacheSpec | None:
        if self.kv_layer is not None:
            return None
        return KvSpec(len(self.heads(shard).kv), (self.key_dim, self.value_dim), itemsize, self.window)
