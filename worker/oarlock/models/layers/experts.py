"""The sum of weight * expert(x) over the experts that the router picks, plus a shared expert."""

from dataclasses import replace

import torch
from torch import Tensor

from oarlock.core.arithmetic import round_up
from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import VEC8, Activations, ExpertCall, MatmulInput
from oarlock.kernels.state import StepShape
from oarlock.models.blocks.experts import ExpertsSpec, NormedExpertsSpec
from oarlock.models.layers.expert_weights import load_experts
from oarlock.models.layers.linear import can_fuse
from oarlock.models.layers.loader import Loader, make_norm
from oarlock.models.layers.mlp import Mlp
from oarlock.models.layers.projection import Projection
from oarlock.models.layers.residual import Branches, InputNorm, plain_values


class Router:
    """The experts' logits, and that of any gate on the shared expert."""

    def __init__(self, loader: Loader) -> None:
        self._context = context = loader.context
        parts = [loader.linear(role) for role in ("router", "shared_gate") if role in loader.linears]
        fused, self._experts = can_fuse(parts), len(parts[0].rows)
        self.projections = [Projection(context, group) for group in ([parts] if fused else ([part] for part in parts))]
        gate_column = self._experts if fused else round_up(self._experts, VEC8)
        self._gate_column = gate_column if len(parts) > 1 else None
        self._width = round_up(gate_column + len(parts) - 1, VEC8)
        context.buffers.reserve(Region.ROUTER, torch.float32, context.limits.tokens, self._width)

    def __call__(self, x: MatmulInput, step: StepShape) -> tuple[Tensor, Tensor | None]:
        out = self._context.buffers.view(Region.ROUTER, torch.float32, step.tokens, self._width)
        for projection, first in zip(self.projections, (0, self._gate_column), strict=False):
            projection(x, step, out[:, first:][:, : projection.matrix.rows])
        return out[:, : self._experts], None if self._gate_column is None else out[:, self._gate_column, None]


class MixtureOfExperts:
    def __init__(self, spec: ExpertsSpec, loader: Loader) -> None:
        self._context, self._hidden = loader.context, loader.model.hidden
        self._router = Router(loader)
        # Stacked with the others, the shared expert needs no kernel of its own, and can have no adapter.
        self.experts = load_experts(spec, loader, bool(spec.shared) and not loader.context.settings.adapter_slots)
        self._shared = None
        if spec.shared and not self.experts.shared:
            self._shared = Mlp(spec.shared, replace(loader, vectors={}))
        self.norm = InputNorm(loader.norm("norm"), deferrable=True)
        self.projections = [*self._router.projections, *(self._shared.projections if self._shared else ())]

    def __call__(self, x: MatmulInput, step: StepShape) -> ExpertCall:
        addend = None
        if self._shared:
            addend = self._context.scratch(Region.DELTA, step.tokens, self._hidden)
            self._context.ops.matmul(*self._shared(x, step), addend)
        logits, shared_gate = self._router(x, step)
        return ExpertCall(x, logits, self.experts, addend, shared_gate)


class NormedExperts:
    """shared_post_norm(shared(x)) + routed_post_norm(experts(routed_norm(residual)))"""

    def __init__(self, spec: NormedExpertsSpec, loader: Loader) -> None:
        assert spec.shared is not None
        self._context, self._hidden = loader.context, loader.model.hidden
        self._router, self._shared = Router(loader), Mlp(spec.shared, loader)
        self.experts = load_experts(spec, loader, with_shared=False)
        self.projections = [*self._router.projections, *self._shared.projections]
        router_gain, eps = loader.vector("router_gain").float() / self._hidden**0.5, loader.model.norm_eps
        # The three norms of the residual differ only in their gains, so one kernel makes them all.
        gains = [loader.norm("norm").gain, loader.norm("routed_norm").gain, router_gain]
        self.norm = InputNorm(make_norm(torch.stack(gains), eps))
        gains = [loader.norm(role).gain for role in ("shared_post_norm", "routed_post_norm")]
        self._post_norms = make_norm(torch.stack(gains), eps)
        loader.context.reserve(Region.NORMED, 3 * self._hidden)
        loader.context.reserve(Region.DELTA, 2 * self._hidden)

    def __call__(self, x: MatmulInput, step: StepShape) -> Branches:
        ops, branches = self._context.ops, self._context.scratch(Region.DELTA, 2, step.tokens, self._hidden)
        for_shared, for_experts, for_router = map(Activations, plain_values(x))
        ops.matmul(*self._shared(for_shared, step), branches[0])
        logits, _ = self._router(for_router, step)
        ops.experts(ExpertCall(for_experts, logits, self.experts), branches[1])
        return Branches(branches, self._post_norms)
