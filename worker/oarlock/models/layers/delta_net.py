"""out_proj(gated norm of the delta rule's outputs), over a recurrent state. See kernels/reference/delta_rule.py."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import VEC8, DeltaHeads, DeltaInputs, MatmulInput
from oarlock.kernels.state import StepShape
from oarlock.models.blocks.delta_net import DeltaNetSpec
from oarlock.models.layers.linear import Linear, can_fuse
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.parallel import ColumnParallel, RowParallel
from oarlock.models.layers.projection import Projection
from oarlock.models.layers.residual import BlockOutput
from oarlock.models.sharding import HeadShard


class DeltaNet:
    def __init__(self, spec: DeltaNetSpec, loader: Loader) -> None:
        self._context = context = loader.context
        shard = spec.heads(context.shard)
        parts = {role: loader.linear(role) for role in loader.linears if role != "out"}
        self._in_projs: list[tuple[Projection, list[int]]] = []  # Each with the widths of the inputs that it makes.
        for roles in _runs_of_one_format(parts):
            order, widths = _row_order(spec, shard, {role: len(parts[role].rows) for role in roles})
            row_order = None if order is None else order.to(context.buffers.device)
            self._in_projs.append((Projection(context, [parts[role] for role in roles], row_order), widths))
        self._out_proj = RowParallel(context, loader.linear("out"))
        in_projs = [projection for projection, _ in self._in_projs]
        self.norm = ColumnParallel(context, in_projs).sole_reader_of(loader.input_norm())
        self.projections = [*in_projs, self._out_proj.projection]

        taps = _taps_by_head(spec, shard, loader.vector("conv")).to(context.ops.dtype)
        rates, biases, gain = (loader.vector(role) for role in ("log_rates", "step_biases", "gain"))
        self._heads = DeltaHeads(spec, shard, taps, rates.exp(), biases, gain, loader.model.norm_eps)
        self._cache, self._layer = loader.kv_cache, loader.layer
        self._width = len(shard.queries) * spec.value_dim
        context.reserve(Region.MIXED, self._width)
        context.ops.reserve_delta_rule(self._heads)

    def __call__(self, x: MatmulInput, step: StepShape) -> BlockOutput:
        inputs, state = self._project(x, step), self._cache.states[self._layer]
        inverse_perm = self._out_proj.projection.matrix.inverse_perm
        out = self._context.scratch(Region.MIXED, step.tokens, self._width)
        return self._out_proj(self._context.ops.delta_rule(inputs, self._heads, state, step, inverse_perm, out), step)

    def _project(self, x: MatmulInput, step: StepShape) -> DeltaInputs:
        """Each matmul has a contiguous output. The narrow ones run first, while the wide one loads its weights."""
        sizes = [step.tokens * projection.matrix.rows for projection, _ in self._in_projs]
        outputs = self._context.scratch(Region.PROJECTED, sum(sizes)).split_with_sizes(sizes)
        inputs: list[Tensor] = []
        for (projection, widths), flat in reversed(list(zip(self._in_projs, outputs, strict=True))):
            projection(x, step, out := flat.view(step.tokens, -1))
            inputs[:0] = out[:, : sum(widths)].split_with_sizes(widths, dim=1)
        return DeltaInputs(*inputs)


def _runs_of_one_format(parts: dict[str, Linear]) -> list[list[str]]:
    """Quantizers usually leave the projections of beta and the step in 16 bits."""
    runs: list[list[str]] = []
    for role, part in parts.items():
        if runs and can_fuse([parts[runs[-1][0]], part]):
            runs[-1].append(role)
        else:
            runs.append([role])
    return runs


def _row_order(spec: DeltaNetSpec, shard: HeadShard, rows: dict[str, int]) -> tuple[Tensor | None, list[int]]:
    """What puts a matmul's outputs in the order of DeltaInputs and pads them to whole vec8s, and the width of each."""
    counts = list(rows.values())
    plain = torch.arange(sum(counts)).split_with_sizes(counts)
    by_input = _ungrouped_rows(spec, shard, rows) if spec.grouped else plain
    order = torch.cat(by_input)
    missing = -len(order) % VEC8
    return pad(order, (0, missing), value=-1) if spec.grouped or missing else None, [len(each) for each in by_input]


def _ungrouped_rows(spec: DeltaNetSpec, shard: HeadShard, roles: Iterable[str]) -> list[Tensor]:
    """For each input that these grouped projections make, its rows among all of theirs."""
    key_heads, ours = len(shard.kv), slice(shard.skew, shard.skew + len(shard.queries))
    rows: list[Tensor] = []
    first = 0
    for role in roles:
        key_dim, value_dim = (spec.key_dim, spec.value_dim) if role == "qkvz" else (0, 1)
        widths = [key_dim] * 2 + [shard.group * value_dim] * 2
        indices = torch.arange(first, first := first + key_heads * sum(widths))
        queries, keys, *by_value_head = indices.view(key_heads, -1).split_with_sizes(widths, dim=1)
        rows += [each.flatten() for each in (queries, keys) if key_dim]
        rows += [each.reshape(-1, value_dim)[ours].flatten() for each in by_value_head]
    return rows


def _taps_by_head(spec: DeltaNetSpec, shard: HeadShard, weight: Tensor) -> Tensor:
    """[this rank's value heads, taps, a head's channels]"""
    widths = [spec.key_heads * spec.key_dim] * 2 + [spec.value_heads * spec.value_dim]
    queries, keys, values = weight.flatten(1).split_with_sizes(widths)
    shared = [each.view(spec.key_heads, -1, spec.taps).repeat_interleave(shard.group, 0) for each in (queries, keys)]
    whole = torch.cat((*shared, values.view(spec.value_heads, -1, spec.taps)), dim=1)
    return whole[shard.queries.start : shard.queries.stop].transpose(1, 2).contiguous()
