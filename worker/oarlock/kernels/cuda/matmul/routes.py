"""One expert block's routing: its arguments, its table, and the kernels that fill it. See csrc/experts/routes.cuh."""

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.operands import VEC8, ExpertCall, Experts
from oarlock.kernels.state import DeviceState

# A lane has each group, and each of a token's slots, of which a few may be shared experts.
MAX_EXPERTS, MAX_TOP_K, MAX_EXPERT_GROUPS = 1024, 24, 32
_LEAST_GROUP_TOKENS = 8


def table_words(experts: Experts, tokens: int) -> list[int]:
    """Of the groups, totals, rows' pairs, picks and weights."""
    pairs = tokens * experts.slots
    return [2 * (experts.count + pairs // _LEAST_GROUP_TOKENS), 2, pairs, pairs, pairs + tokens]


class Routes:
    def __init__(
        self, launcher: Launcher, buffers: Buffers, state: DeviceState, call: ExpertCall, counts_reads: bool
    ) -> None:
        self._launch = launcher.launch
        self._experts = experts = call.experts
        self._tokens = len(call.logits)
        routing, sizes = experts.routing, table_words(experts, self._tokens)
        table = buffers.view(Region.ROUTES, torch.int32, sum(sizes))
        groups, totals, pairs, self._picks, self.weights = table.split_with_sizes(sizes)
        self.table = {"groups": groups, "pairs": pairs, "totals": totals}
        self.router = {
            "logits": call.logits,
            "shared_gate": call.shared_gate,
            "bias": routing.bias,
            "expert_scales": routing.expert_scales,
            "tokens": state.tokens,
            "spread_padding": state.spread_padding,
            "weights": self.weights,
            "reads": state.expert_reads if counts_reads else None,
            "token_count": self._tokens,
            "logit_stride": call.logits.stride(0),
            "gate_stride": 0 if call.shared_gate is None else call.shared_gate.stride(0),
            "first_held": experts.held.start,
            "held": len(experts.held),
            "renormalize": routing.renormalize,
            "scale": routing.scale,
        }
        self.defines = {
            "EXPERT_COUNT": routing.experts,
            "TOP_K": routing.top_k,
            "SHARED_EXPERTS": experts.shared,
            "EXPERT_GROUPS": routing.groups,
            "TOP_GROUPS": routing.top_groups,
            "GROUP_TOP": routing.group_top,
            "SOFTMAX": int(routing.scoring == "softmax"),
            "BY_SCORE": int(routing.bias is not None or routing.group_top > 1),
        }

    def fill_table(self, group_tokens: int) -> None:
        router, picks = self.router, self._picks
        self._launch("pick_experts", self.defines, (ceil_div(self._tokens, 4), 1), 128, router=router, picks=picks)
        defines = self.defines | {"GROUP_TOKENS": group_tokens}
        self._launch("sort_pairs", defines, (1, 1), 1024, router=router, routes=self.table, picks=picks)

    def gather(self, x: Tensor, out: Tensor) -> None:
        """After `fill_table`."""
        self._launch(
            "gather_pairs",
            self.defines,
            (ceil_div(len(out), 8), 1),
            256,
            router=self.router,
            routes=self.table,
            picks=self._picks,
            orders=self._experts.orders,
            x=x,
            out=out,
            vec8s=out.shape[1] // VEC8,
            x_stride=x.stride(0),
        )
