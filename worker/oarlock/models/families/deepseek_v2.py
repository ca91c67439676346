"""DeepSeek V2 and V2-Lite."""

from dataclasses import replace
from typing import Literal

from oarlock.core.errors import CheckpointError
from oarlock.core.settings import Count
from oarlock.models.blocks.experts import RouterSpec
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.families.deepseek import Deepseek
from oarlock.models.families.family import Natural
from oarlock.models.fields import Positive, unsupported

_METHODS = ("greedy", "group_limited_greedy")


class DeepseekV2(Deepseek):
    model_types = ("deepseek_v2",)
    architectures = ("DeepseekV2ForCausalLM",)

    vocab_size: Count = 102400
    mlp_bias: bool = False
    rope_interleave: Literal[True] = True
    moe_intermediate_size: Count = 1407
    n_routed_experts: Count = 64
    n_shared_experts: Natural | None = 2
    num_experts_per_tok: Count = 6
    n_group: Count | None = None
    topk_group: Count | None = None
    norm_topk_prob: bool | None = False
    routed_scaling_factor: Positive = 1.0
    first_k_dense_replace: Natural = 0
    num_nextn_predict_layers: Natural = 0
    scoring_func: str = "softmax"
    topk_method: str = "greedy"

    def mlp(self, index: int, where: str) -> MlpSpec:
        return replace(super().mlp(index, where), bias=self.mlp_bias)

    def router(self, where: str) -> RouterSpec:
        if self.scoring_func != "softmax":
            raise unsupported(where, "scoring_func", self.scoring_func, ["softmax"])
        if self.topk_method not in _METHODS:
            raise unsupported(where, "topk_method", self.topk_method, _METHODS)
        if self.norm_topk_prob:
            raise CheckpointError(f"{where}: norm_topk_prob is not supported in V2, whose implementations differ on it")
        router = self.grouped_router()
        return replace(router, groups=1, top_groups=1) if self.topk_method == "greedy" else router
