"""Routing, and the experts' MLPs one at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from oarlock.kernels.operands import VEC8, ExpertCall, Experts, Matrix, Routing
from oarlock.models.blocks.block import Activation


def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each token's experts, best first, and their weights."""
    logits = logits[:, : routing.experts]
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = scores if routing.bias is None else scores + routing.bias
    if routing.groups > 1:
        groups = merits.unflatten(1, (routing.groups, -1))
        best = _best(groups.topk(routing.group_top).values.sum(-1), routing.top_groups)
        lost = torch.ones(groups.shape[:2], dtype=torch.bool).scatter_(1, best, False)
        merits = groups.masked_fill(lost[..., None], -torch.inf).flatten(1)
    ids = _best(merits, routing.top_k)
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids, weights * routing.scale * (1 if routing.expert_scales is None else routing.expert_scales[ids])


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[:, :count]


def mix_experts(call: ExpertCall, x: Tensor, real: Tensor) -> Tensor:
    """`real` says which rows are not padding."""
    experts, hidden, out = call.experts, x.shape[1], torch.zeros_like(x)
    x, total = x[real], out[real]
    for index in range(len(experts.held), experts.count):
        total += _expert(experts, index, x)[:, :hidden]
    if call.addend is not None:
        total += call.addend[real]
    if call.shared_gate is not None:
        total *= call.shared_gate[real].sigmoid()
    ids, weights = route(call.logits[real], experts.routing)
    for picked in filter(experts.held.__contains__, ids.unique().tolist()):
        rows, places = (ids == picked).nonzero(as_tuple=True)
        total[rows] += weights[rows, places, None] * _expert(experts, picked - experts.held.start, x[rows])[:, :hidden]
    out[real] = total
    return out


def _expert(experts: Experts, index: int, x: Tensor) -> Tensor:
    def linear(x: Tensor, matrix: Matrix) -> Tensor:
        weight = matrix.data.unflatten(0, (experts.count, -1))[index]
        bias = None if matrix.bias is None else matrix.bias.view(experts.count, -1)[index]
        return functional.linear(x[:, : weight.shape[1]], weight, bias)

    if experts.orders is not None:
        x = x[:, experts.orders[index]].where(experts.orders[index] >= 0, 0)
    gate, up = linear(x, experts.gate_up).unflatten(1, (-1, 2, VEC8)).unbind(2)
    if experts.clamp is None:
        return linear(gated(gate, up, experts.activation).flatten(1), experts.down)
    limit, alpha = experts.clamp
    gate = gate.clamp(max=limit)
    return linear((gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)).flatten(1), experts.down)
