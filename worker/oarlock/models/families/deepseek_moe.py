"""DeepSeek's experts, which GLM and Kimi have too. The defaults are those of V3."""

from dataclasses import replace
from typing import Literal

from oarlock.core.settings import Count
from oarlock.models.blocks.experts import ExpertsSpec, RouterSpec
from oarlock.models.families.family import Family, Natural
from oarlock.models.fields import Positive, unsupported
from oarlock.models.spec import DType, ModelSpec


class DeepseekMoe(Family):
    layer_types: None = None
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    num_local_experts: Count | None = None  # Another name for it.
    n_shared_experts: Natural | None = 1
    num_experts_per_tok: Count = 8
    n_group: Count | None = 8
    topk_group: Count | None = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 2.5
    first_k_dense_replace: Natural = 3
    num_nextn_predict_layers: Natural = 1
    num_mtp_layers: Natural = 0  # Another name for it.
    # The publishers' own code reads these, and transformers does not. With other values the two would differ.
    moe_layer_freq: Literal[1] = 1
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"

    def spec(self, dtype: DType, where: str) -> ModelSpec:
        return replace(super().spec(dtype, where), draft_layers=max(self.num_nextn_predict_layers, self.num_mtp_layers))

    def is_sparse(self, index: int, where: str) -> bool:
        return index >= self.first_k_dense_replace

    def router(self, where: str) -> RouterSpec:
        for key, only in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
            if getattr(self, key) != only:
                raise unsupported(where, key, getattr(self, key), [only])
        bias = "mlp.gate.e_score_correction_bias"
        return replace(self.grouped_router(), scoring="sigmoid", group_top=2, selection_bias=bias)

    def grouped_router(self) -> RouterSpec:
        return RouterSpec(
            self.num_local_experts or self.n_routed_experts,
            self.num_experts_per_tok,
            renormalize=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
            groups=self.n_group or 1,
            top_groups=self.topk_group or 1,
        )

    def experts(self, index: int, where: str) -> ExpertsSpec | None:
        if not self.is_sparse(index, where):
            return None
        width, count = self.moe_intermediate_size, self.n_shared_experts
        shared = (
            replace(self.mlp(index, where), intermediate=count * width, module="mlp.shared_experts") if count else None
        )
        return ExpertsSpec(self.router(where), width, self.activation(where), shared=shared)
