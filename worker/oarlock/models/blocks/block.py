"""What loading, sharding, adapters and scheduling need to know of any block."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from oarlock.core.cache import CacheSpec
from oarlock.models.sharding import Shard
from oarlock.models.tensors import Linears, Vectors, VectorSpec, norm_weight

Activation = Literal["silu", "gelu_tanh"]


class Cost(NamedTuple):
    """Multiply-adds over all ranks."""

    token_macs: int  # For each token,
    context_macs: int = 0  # and for each position that it attends to.


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    """residual = (residual + post_norm(block(norm(residual)))) * scalar, with those of the three that are named.

    Names are those of transformers, within a layer.
    """

    replicated: ClassVar[bool] = False  # Every rank computes the whole output, so there is nothing to all-reduce.

    norm: str | None = None
    post_norm: str | None = None
    scalar: str | None = None

    @abstractmethod
    def linears(self, hidden: int, shard: Shard) -> Linears:
        """The block's weights, and the part of each that `shard` holds."""

    @abstractmethod
    def check_ranks(self, ranks: int) -> None:
        """Refuses a count that would leave a rank nothing to compute."""

    def vectors(self, hidden: int, shard: Shard) -> Vectors:
        """Every other tensor, but for the biases of `linears`."""
        norms = {"norm": self.norm, "post_norm": self.post_norm}
        vectors = {role: norm_weight(module, hidden) for role, module in norms.items() if module}
        return vectors | ({"scalar": VectorSpec(self.scalar, 1)} if self.scalar else {})

    def unused_modules(self) -> tuple[str, ...]:
        """Those that a checkpoint may have, and that cannot change the output."""
        return ()

    def cost(self, hidden: int) -> Cost:
        return Cost(sum(linear.outputs * linear.inputs for linear in self.linears(hidden, Shard()).values()))

    def cache(self, shard: Shard, itemsize: int) -> CacheSpec | None:
        """What the block keeps between steps. `itemsize` is that of the KV cache's dtype."""
        return None
