"""The maths of a forward pass in plain torch. It computes in float32, and holds weights dequantized."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from oarlock.core.arithmetic import round_up
from oarlock.kernels.operands import (
    VEC8,
    Activations,
    DeltaHeads,
    DeltaInputs,
    ExpertCall,
    Experts,
    Heads,
    KvPages,
    LatentHeads,
    Matmul,
    MatmulInput,
    MatmulKernel,
    Matrix,
    Norm,
    Qkv,
    ResidualUpdate,
    StatePieces,
)
from oarlock.kernels.reference import steps
from oarlock.kernels.reference.attention import append_kv, attend, rms_norm
from oarlock.kernels.reference.delta_rule import delta_rule
from oarlock.kernels.reference.experts import gated, mix_experts
from oarlock.kernels.reference.latent import append_latent, attend_latent
from oarlock.kernels.state import ADAPTER, ID, SLOT_INDEX, DeviceState, StepShape
from oarlock.models.blocks.block import Activation
from oarlock.weights.formats.codes import E4M3_MAX, to_e4m3
from oarlock.weights.formats.corrected import CorrectedWeight
from oarlock.weights.formats.quantized import Fp8Activations, QuantizedWeight
from oarlock.weights.formats.weight import Weight


class ReferenceOps:
    dtype = torch.float32
    peer_tokens = 0
    kernels = frozenset({MatmulKernel.SMALL_GEMM, MatmulKernel.CUBLAS})

    def __init__(self, state: DeviceState) -> None:
        self._state = state

    def pack(self, weight: Weight | CorrectedWeight, bias: Tensor | None, tokens: int) -> Matrix:
        (rows, columns), bias = weight.shape, None if bias is None else bias.float()
        activations = weight.activations if isinstance(weight, QuantizedWeight) else None
        return Matrix(weight.dequantize(self.dtype), rows, round_up(columns, VEC8), bias, activations=activations)

    def unpack(self, matrix: Matrix) -> Tensor:
        return matrix.data

    def reserve_lora(self, adapters: int, width: int) -> None:
        """Here torch allocates its own scratch."""

    def reserve_attention(self, heads: Heads) -> None:
        """Likewise."""

    def reserve_delta_rule(self, heads: DeltaHeads) -> None:
        """Likewise."""

    def reserve_latent(self, heads: LatentHeads, context: int) -> None:
        """Likewise."""

    def reserve_experts(self, experts: Experts, hidden: int) -> None:
        """Likewise."""

    def begin_step(self, shape: StepShape) -> None:
        steps.begin_step(self._state, shape)

    def embed(self, table: Matrix, first_row: int, scale: float, out: Tensor) -> None:
        rows = self._state.tokens[: len(out), ID] - first_row
        self.gather_rows(table.data, rows.where(rows < table.rows, -1), out)
        out *= scale

    def gather_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        out.copy_(table[indices.clamp(min=0)].where(indices[:, None] >= 0, 0))

    def copy_rows(self, rows: Tensor, out: Tensor) -> None:
        out.copy_(rows)

    def add_norm(self, residual: Tensor, update: ResidualUpdate | None, norm: Norm | None, out: Tensor) -> Activations:
        if update:
            delta = _normed(update.delta, update.branch_norm).sum(0) if update.branch_norm else update.delta
            residual += _normed(delta, update.norm) if update.norm else delta
            residual *= update.scale
        return Activations(out.copy_(_normed(residual, norm)) if norm else residual)

    def matmul(self, x: MatmulInput, matmul: Matmul, out: Tensor) -> None:
        out.copy_(self._linear(x, matmul))

    def gated_matmul(self, x: MatmulInput, matmul: Matmul, activation: Activation, out: Tensor) -> None:
        gate, up = self._linear(x, matmul).unflatten(1, (-1, 2, VEC8)).unbind(2)
        self.activate(gate, up, activation, out)

    def matmul_add_norm(self, x: MatmulInput, matmul: Matmul, residual: Tensor, norm: Norm, out: Tensor) -> MatmulInput:
        return self.add_norm(residual, ResidualUpdate(self._linear(x, matmul)), norm, out)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        out.copy_(gated(gate, up, activation).flatten(1))

    def experts(self, call: ExpertCall, out: Tensor) -> None:
        assert isinstance(call.x, Activations), "this back end defers no norm"
        out.copy_(mix_experts(call, call.x.values, self._state.tokens[: len(out), SLOT_INDEX] >= 0))

    def experts_add_norm(self, call: ExpertCall, residual: Tensor, norm: Norm, out: Tensor) -> MatmulInput:
        self.experts(call, delta := torch.empty_like(out))
        return self.add_norm(residual, ResidualUpdate(delta), norm, out)

    def mean_squares(self, queries: Tensor, keys: Tensor, totals: tuple[int, int], out: Tensor) -> None:
        out[:, 0], out[:, 1] = queries.square().sum(1) / totals[0], keys.square().sum(1) / totals[1]

    def append_kv(self, qkv: Qkv, heads: Heads, pages: KvPages) -> None:
        append_kv(self._state, qkv, heads, pages)

    def attend(
        self, qkv: Qkv, heads: Heads, pages: KvPages, shape: StepShape, inverse_perm: Tensor | None, out: Tensor
    ) -> Activations:
        attend(self._state, qkv, heads, pages, out)
        return Activations(out)

    def delta_rule(
        self,
        inputs: DeltaInputs,
        heads: DeltaHeads,
        pieces: Sequence[StatePieces],
        shape: StepShape,
        inverse_perm: Tensor | None,
        out: Tensor,
    ) -> Activations:
        delta_rule(self._state, inputs, heads, pieces, shape.purpose, out)
        return Activations(out)

    def append_latent(self, compressed: Tensor, heads: LatentHeads, pages: KvPages, queries: Tensor | None) -> None:
        append_latent(self._state, compressed, heads, pages, queries)

    def attend_latent(
        self, queries: Tensor, heads: LatentHeads, kv_b: Matmul, pages: KvPages, shape: StepShape, out: Tensor
    ) -> None:
        attend_latent(self._state, queries, heads, kv_b, pages, out)

    def _linear(self, given: MatmulInput, matmul: Matmul) -> Tensor:
        assert isinstance(given, Activations), "this back end defers no norm"
        x = given.values
        matrix, kernel, lora = matmul
        rounded = _rounded(x, matrix.activations) if matrix.activations and kernel.rounds_activations else x
        y = functional.linear(rounded[:, : matrix.data.shape[1]], matrix.data, matrix.bias)
        if lora:
            for adapter, rank in enumerate(lora.ranks.tolist()):
                ours = self._state.tokens[: len(x), ADAPTER] == adapter
                y[ours] += x[ours] @ lora.lora_a[adapter, :rank].T @ lora.lora_b[:, adapter, :rank].T
        return y


def _normed(x: Tensor, norm: Norm) -> Tensor:
    return rms_norm(x, None, norm.eps) * norm.gain.unsqueeze(-2)


def _rounded(x: Tensor, activations: Fp8Activations) -> Tensor:
    groups = x.unflatten(1, (-1, 128 if activations.scaling == "group" else x.shape[1]))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12) / E4M3_MAX
    if activations.scaling == "static":
        scales = torch.full_like(scales, activations.scale)
    return to_e4m3(groups * scales.reciprocal()).float().mul(scales).flatten(1)
