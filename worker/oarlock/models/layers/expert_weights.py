"""Packs a rank's experts into two matrices, in which they follow one another along the rows."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from oarlock.kernels.interface import Ops
from oarlock.kernels.operands import VEC8, Clamp, Experts, Matrix, Routing
from oarlock.models.blocks.experts import ExpertsSpec
from oarlock.models.layers.linear import reorder_rows
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.mlp import gated_order
from oarlock.models.tensors import StackSpec
from oarlock.weights.formats.stacks import Biased, ExpertRun, can_stack, same_order, stack

_TILE_ROWS = 16


def load_experts(spec: ExpertsSpec, loader: Loader, with_shared: bool) -> Experts:
    """`with_shared` stacks the shared expert too, where it can be cut into pieces that are like the routed ones."""
    context, source = loader.context, loader.source
    # Slices of act-order weights would have different groups in each expert.
    whole = source.reorders(loader.prefix + spec.module)
    ours = spec.stack(loader.model.hidden, context.shard, whole).under(loader.prefix)
    runs = source.experts(ours)
    shared = _shared_pieces(loader, ours, runs[0]) if with_shared else []
    gate_up, down, orders = _pack(context.ops, [*runs, *shared], ours, len(ours.held) + len(shared))
    clamp = Clamp(*spec.clamp) if spec.clamp else None
    experts = Experts(_routing(spec, loader), ours.held, len(shared), gate_up, down, spec.activation, clamp, orders)
    context.ops.reserve_experts(experts, ours.hidden)
    return experts


def _routing(spec: ExpertsSpec, loader: Loader) -> Routing:
    router = spec.router
    bias, scales = (
        loader.vector(role) if role in loader.vectors else None for role in ("selection_bias", "expert_scales")
    )
    groups = router.groups, router.top_groups, router.group_top
    return Routing(
        router.experts, router.top_k, router.scoring, router.renormalize, router.scale, *groups, bias, scales
    )


def _shared_pieces(loader: Loader, routed: StackSpec, like: ExpertRun) -> list[ExpertRun]:
    gate, up, down = (loader.linears[role] for role in ("gate", "up", "down"))
    ours, width = gate.part[0], len(routed.part)
    if len(ours) % width or gate.bias or routed.bias or len(ours) > 4 * width:
        return []
    pieces = []
    for part in (ours[start : start + width] for start in range(0, len(ours), width)):
        cut = {"gate": replace(gate, rows=part), "up": replace(up, rows=part), "down": replace(down, columns=part)}
        pieces.append(ExpertRun(*(Biased(replace(loader, linears=cut).linear(role).weight) for role in cut)))
    alike = all(can_stack([part.weight for part in parts]) for parts in zip(like, *pieces, strict=True))
    return pieces if alike else []


def _pack(ops: Ops, runs: list[ExpertRun], spec: StackSpec, count: int) -> tuple[Matrix, Matrix, Tensor | None]:
    width, hidden = len(spec.part), spec.hidden
    down, down_bias, middle = stack([run.down for run in runs], hidden, ops.dtype)
    device = next(iter(down.tensors.values())).device
    if hidden % _TILE_ROWS:
        down, down_bias = reorder_rows(down, down_bias, _in_turn(_padded(hidden, _TILE_ROWS, device), count, hidden))

    one_input = all(same_order(run.gate.weight, run.up.weight) for run in runs)
    gate_up, bias, orders = stack([run.gate for run in runs] + [run.up for run in runs], width, ops.dtype, one_input)
    # Each intermediate is made in the order in which its expert's `down` stores its columns.
    middle = _padded(width, VEC8, device) if middle is None else middle
    gate_up, bias = reorder_rows(gate_up, bias, gated_order(_in_turn(middle, count, width), count * width))
    # Where ranks split the columns their results are added, so only the first has the bias.
    packed = ops.pack(gate_up, bias, tokens=0), ops.pack(down, None if spec.part.start else down_bias, tokens=0)
    return *packed, None if orders is None else orders[:count].clone()


def _padded(rows: int, unit: int, device: torch.device) -> Tensor:
    return pad(torch.arange(rows, device=device), (0, -rows % unit), value=-1)


def _in_turn(orders: Tensor, count: int, rows: int) -> Tensor:
    """One order for the whole stack, from one within each expert of so many rows."""
    starts = torch.arange(count, device=orders.device)[:, None] * rows
    return torch.where(orders < 0, -1, orders + starts).flatten()
