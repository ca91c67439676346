"""A mixture of experts: a router picks a few gated MLPs for each token, and their outputs are weighed and added."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from oarlock.core.errors import CheckpointError
from oarlock.models.blocks.block import Activation, BlockSpec, Cost
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.sharding import Shard, check_width
from oarlock.models.tensors import Linears, LinearSpec, StackSpec, Vectors, VectorSpec, norm_weight

_NARROWEST_SLICE = 256  # Below this width, the kernels are slower on slices than on whole experts.
_MOST_IMBALANCE = 1.1  # Of the widest slice to the mean.


def distinct_experts(experts: int, top_k: int, tokens: int) -> float:
    """How many a layer reads in one step, if routing is uniform."""
    return experts * (1 - (1 - top_k / experts) ** tokens)


@dataclass(frozen=True, slots=True)
class RouterSpec:
    """`Routing` in kernels/operands.py gives the meanings. The last three name tensors."""

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1
    bias: bool = False  # On the logits.
    module: str = "mlp.gate"
    selection_bias: str | None = None
    expert_scales: str | None = None

    def check(self, where: str) -> None:
        size = self.experts // self.groups
        if self.experts % self.groups or (self.groups > 1 and size < self.group_top):
            raise CheckpointError(f"{where}: {self.experts} experts cannot form n_group {self.groups} groups")
        if self.top_groups > self.groups:
            raise CheckpointError(f"{where}: topk_group {self.top_groups} exceeds n_group {self.groups}")
        if self.top_k > size * self.top_groups:
            raise CheckpointError(f"{where}: a token cannot take {self.top_k} experts out of {size * self.top_groups}")


@dataclass(frozen=True)
class ExpertsSpec(BlockSpec):
    router: RouterSpec
    width: int
    activation: Activation = "silu"
    _: KW_ONLY
    module: str = "mlp.experts"
    norm: str | None = "post_attention_layernorm"
    bias: bool = False
    interleaved: bool = False
    clamp: tuple[float, float] | None = None  # The limit and alpha of a clamped SwiGLU, in place of the activation.
    shared: MlpSpec | None = None  # Every token takes it.
    shared_gate: str | None = None  # A module of one output, whose sigmoid scales the shared expert.

    def stack(self, hidden: int, shard: Shard, prefer_whole: bool = False) -> StackSpec:
        """Ranks each take a slice of every expert where slices are wide and even, and else a run of whole experts."""
        count, widest = self.router.experts, shard.widest(self.width)
        even = _NARROWEST_SLICE <= widest <= _MOST_IMBALANCE * self.width / shard.ranks
        sliced = count < shard.ranks or (even and not prefer_whole)
        held, part = (range(count), shard.width(self.width)) if sliced else (shard.share(count), range(self.width))
        return StackSpec(self.module, count, hidden, self.width, held, part, self.bias, self.interleaved)

    def linears(self, hidden: int, shard: Shard) -> Linears:
        """All but the routed experts', which `stack` describes."""
        router = self.router
        logits = LinearSpec(router.module, router.experts, hidden, adaptable=False, quantized=False, router=True)
        linears = {"router": replace(logits, bias=router.bias)}
        if self.shared_gate:
            linears["shared_gate"] = replace(logits, name=self.shared_gate, outputs=1)
        return linears | (self.shared.linears(hidden, shard) if self.shared else {})

    def vectors(self, hidden: int, shard: Shard) -> Vectors:
        vectors, router = super().vectors(hidden, shard), self.router
        if router.selection_bias:
            vectors["selection_bias"] = VectorSpec(router.selection_bias, router.experts, float32=True, deviation=0.002)
        if router.expert_scales:
            vectors["expert_scales"] = VectorSpec(router.expert_scales, router.experts, float32=True)
        return vectors

    def check_ranks(self, ranks: int) -> None:
        if self.router.experts < ranks:
            check_width(self.width, ranks)
        if self.shared:
            self.shared.check_ranks(ranks)

    def cost(self, hidden: int) -> Cost:
        return Cost(super().cost(hidden).token_macs + self.router.top_k * 3 * self.width * hidden)


@dataclass(frozen=True, kw_only=True)
class NormedExpertsSpec(ExpertsSpec):
    """Gemma 4's: the shared MLP, the router and the routed experts each have a norm of their own before them.

    `norm` is the shared MLP's. Both outputs are normed before they are added.
    """

    router_gain: str  # The tensor. The root of the hidden size divides it.
    routed_norm: str
    routed_post_norm: str
    shared_post_norm: str

    def vectors(self, hidden: int, shard: Shard) -> Vectors:
        norms = ("routed_norm", "routed_post_norm", "shared_post_norm")
        own = {role: norm_weight(getattr(self, role), hidden) for role in norms}
        gain = VectorSpec(self.router_gain, hidden, mean=hidden**0.5)
        return super().vectors(hidden, shard) | own | {"router_gain": gain}
