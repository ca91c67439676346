"""Gated DeltaNet: linear attention whose memory is one matrix for each head."""

from dataclasses import KW_ONLY, dataclass, replace

from oarlock.core.cache import PAGE_TOKENS, CacheSpec, StatePart, StateSpec
from oarlock.core.errors import StartupError
from oarlock.models.blocks.block import BlockSpec, Cost
from oarlock.models.sharding import HeadShard, Shard, head_elements
from oarlock.models.tensors import Linears, LinearSpec, Vectors, VectorSpec, fusable

RING_TOKENS = 2 * PAGE_TOKENS  # Those since the checkpoint, and a verify step's.


@dataclass(frozen=True)
class DeltaNetSpec(BlockSpec):
    key_heads: int
    value_heads: int  # Consecutive ones share a key head's queries and keys.
    key_dim: int
    value_dim: int
    taps: int  # Of the causal convolution over queries, keys and values.
    _: KW_ONLY
    module: str = "linear_attn"
    norm: str | None = "input_layernorm"
    grouped: bool = False  # Two input projections, whose rows are grouped by key head, stand for the usual four.
    channels_last: bool = False  # The convolution's weight is [channels, taps, 1], and not [channels, 1, taps].

    @property
    def head_channels(self) -> int:
        """A value head's inputs to the convolution: a query, a key and a value."""
        return 2 * self.key_dim + self.value_dim

    def heads(self, shard: Shard) -> HeadShard:
        """Value heads take the place of attention's query heads."""
        return shard.heads(self.value_heads, self.key_heads)

    def linears(self, hidden: int, shard: Shard) -> Linears:
        """The inputs come in the order of query, key, value, gate, beta and step."""
        heads = self.heads(shard)

        def by_key_head(name: str, rows: int) -> LinearSpec:
            return LinearSpec(f"{self.module}.{name}", self.key_heads * rows, hidden, head_elements(heads.kv, rows))

        def by_value_head(name: str, rows: int) -> LinearSpec:
            ours = head_elements(heads.queries, rows)
            return LinearSpec(f"{self.module}.{name}", self.value_heads * rows, hidden, ours)

        if self.grouped:
            wide = {"qkvz": by_key_head("in_proj_qkvz", 2 * self.key_dim + 2 * heads.group * self.value_dim)}
            narrow = {"ba": by_key_head("in_proj_ba", 2 * heads.group)}
        else:
            wide = fusable(
                f"{self.module}.in_proj_qkv",
                q=by_key_head("in_proj_q", self.key_dim),
                k=by_key_head("in_proj_k", self.key_dim),
                v=by_value_head("in_proj_v", self.value_dim),
            ) | {"z": by_value_head("in_proj_z", self.value_dim)}
            narrow = {role: by_value_head(f"in_proj_{role}", 1) for role in "ba"}
        width, ours = self.value_heads * self.value_dim, head_elements(heads.queries, self.value_dim)
        output = LinearSpec(f"{self.module}.out_proj", hidden, width, columns=ours, input_id=1)
        return wide | {role: replace(each, quantized=False) for role, each in narrow.items()} | {"out": output}

    def vectors(self, hidden: int, shard: Shard) -> Vectors:
        module, count, ours = self.module, self.value_heads, self.heads(shard).queries
        channels = 2 * self.key_heads * self.key_dim + count * self.value_dim
        taps = (self.taps, 1) if self.channels_last else (1, self.taps)
        return super().vectors(hidden, shard) | {
            "conv": VectorSpec(f"{module}.conv1d.weight", channels, shape=taps, mean=0, deviation=0.5),
            "log_rates": VectorSpec(f"{module}.A_log", count, ours, float32=True, mean=0, deviation=1),
            "step_biases": VectorSpec(f"{module}.dt_bias", count, ours, float32=True, mean=-3, deviation=1),
            "gain": VectorSpec(f"{module}.norm.weight", self.value_dim, float32=True, mean=1),
        }

    def check_ranks(self, ranks: int) -> None:
        if ranks > self.value_heads:
            raise StartupError(f"--gpus {ranks} exceeds the model's {self.value_heads} linear attention heads")

    def cost(self, hidden: int) -> Cost:
        return Cost(super().cost(hidden).token_macs + 3 * self.value_heads * self.key_dim * self.value_dim)

    def cache(self, shard: Shard, itemsize: int) -> CacheSpec | None:
        """Each head's matrix, window and ring, with room for either back end. See csrc/recurrent/delta_rule.cuh."""
        heads, channels = len(self.heads(shard).queries), self.head_channels
        token_bytes = max(6 * (self.key_dim + self.value_dim), 4 * channels) + 16
        return StateSpec(
            (
                StatePart(heads, 4 * self.key_dim * self.value_dim, snapshot=True),
                StatePart(heads, 4 * (self.taps - 1) * channels, snapshot=True),
                StatePart(heads, RING_TOKENS * token_bytes + 128, snapshot=False),
            )
        )
