"""Every operation in plain torch. It computes in float32, and holds weights dequantized."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from oarlock.core.arithmetic import round_up
from oarlock.kernels.operands import (
    PIECE,
    Activations,
    Change,
    Heads,
    KvPages,
    Matrix,
    Norm,
    Product,
    ProductKernel,
    Qkv,
)
from oarlock.kernels.reference import rejection, steps
from oarlock.kernels.reference.attention import attend, rms_norm
from oarlock.kernels.reference.sampling import adopt_row, elect_row, nominate_row, sample_row
from oarlock.kernels.state import ADAPTER, ID, DeviceState, Masks, Purpose, StepShape
from oarlock.models.spec import Activation
from oarlock.weights.formats.codes import E4M3_MAX, to_e4m3
from oarlock.weights.formats.corrected import CorrectedWeight
from oarlock.weights.formats.quantized import Fp8Activations, QuantizedWeight
from oarlock.weights.formats.weight import Weight


class ReferenceBackend:
    dtype = torch.float32
    peer_tokens = 0
    kernels = frozenset({ProductKernel.VECTOR, ProductKernel.LIBRARY})

    def __init__(self, state: DeviceState) -> None:
        self.state = state
        self._vocab_size = 0
        self._pool: Sequence[KvPages] = ()

    def pack(self, weight: Weight | CorrectedWeight, bias: Tensor | None, tokens: int) -> Matrix:
        (rows, columns), bias = weight.shape, None if bias is None else bias.float()
        activations = weight.activations if isinstance(weight, QuantizedWeight) else None
        return Matrix(weight.dequantize(self.dtype), rows, round_up(columns, PIECE), bias, activations=activations)

    def unpack(self, matrix: Matrix) -> Tensor:
        return matrix.data

    def expect_pool(self, pool: Sequence[KvPages]) -> None:
        self._pool = pool

    def expect_adapters(self, slots: int, width: int) -> None:
        """Here torch allocates its own scratch."""

    def expect_attention(self, heads: Heads) -> None:
        """Likewise."""

    def expect_sampling(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def compile_for(self, work: Callable[[], None]) -> None:
        """There is nothing to compile."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def begin_step(self, shape: StepShape) -> None:
        steps.begin_step(self.state, shape)

    def look_up(self) -> None:
        steps.look_up(self.state)

    def repeat_guess(self, guess: Callable[[], None]) -> None:
        guess()
        while rejection.is_confident(self.state):
            guess()

    def accept(self) -> None:
        steps.accept(self.state, self._pool)

    def embed(self, table: Matrix, first_row: int, scale: float, out: Tensor) -> None:
        rows = self.state.tokens[: len(out), ID] - first_row
        self.gather_rows(table.data, rows.where(rows < table.rows, -1), out)
        out *= scale

    def gather_rows(self, table: Tensor, indices: Tensor, out: Tensor) -> None:
        out.copy_(table[indices.clamp(min=0)].where(indices[:, None] >= 0, 0))

    def add_norm(self, residual: Tensor, change: Change | None, norm: Norm | None, out: Tensor) -> Activations:
        if change:
            residual += rms_norm(change.delta, change.norm.gain, change.norm.eps) if change.norm else change.delta
            residual *= change.scale
        return Activations(out.copy_(rms_norm(residual, norm.gain, norm.eps)) if norm else residual)

    def product(self, x: Activations, product: Product, out: Tensor) -> None:
        out.copy_(self._linear(x.values, product))

    def gated_product(self, x: Activations, product: Product, activation: Activation, out: Tensor) -> None:
        gate, up = self._linear(x.values, product).unflatten(1, (-1, 2, PIECE)).unbind(2)
        self.activate(gate, up, activation, out)

    def product_add_norm(
        self, x: Activations, product: Product, residual: Tensor, norm: Norm, out: Tensor
    ) -> Activations:
        return self.add_norm(residual, Change(self._linear(x.values, product)), norm, out)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
        opened = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
        out.copy_((opened * up).flatten(1))

    def attend(
        self, qkv: Qkv, heads: Heads, pages: KvPages, shape: StepShape, places: Tensor | None, out: Tensor
    ) -> Activations:
        attend(self.state, qkv, heads, pages, out)
        return Activations(out)

    def sample(self, logits: Tensor, token_limit: int, softcap: float | None, purpose: Purpose) -> None:
        for row, token in self._sampled_tokens(len(logits)):
            sample_row(self.state, row, token, _capped(logits[row], softcap), token_limit, purpose)

    def redraw(self, logits: Tensor, token_limit: int, softcap: float | None, masks: Masks) -> None:
        for row, token in self._sampled_tokens(len(logits)):
            if (place := int(masks.places[row])) >= 0:
                capped = _capped(logits[row], softcap)
                sample_row(self.state, row, token, capped, token_limit, Purpose.PLAIN, masks.bits[place])

    def adopt(self, rows: int) -> None:
        for row, token in self._sampled_tokens(rows):
            adopt_row(self.state, row, token)

    def nominate(self, logits: Tensor, first_id: int, widest: int, token_limit: int, softcap: float | None) -> Tensor:
        nominations = torch.zeros(len(logits), 4)
        for row, token in self._sampled_tokens(len(logits)):
            nominations[row] = nominate_row(
                self.state, token, _capped(logits[row], softcap), first_id, self._vocab_size, token_limit
            )
        return nominations

    def elect(self, nominations: Tensor) -> None:
        for row, token in self._sampled_tokens(nominations.shape[1]):
            elect_row(self.state, row, token, nominations[:, row])

    def _sampled_tokens(self, rows: int) -> list[tuple[int, list[int]]]:
        indices = self.state.logit_tokens[:rows].tolist()
        return [(row, self.state.tokens[index].tolist()) for row, index in enumerate(indices) if index >= 0]

    def _linear(self, x: Tensor, product: Product) -> Tensor:
        matrix, kernel, low_rank = product
        rounded = _rounded(x, matrix.activations) if matrix.activations and kernel.rounds_activations else x
        y = functional.linear(rounded[:, : matrix.data.shape[1]], matrix.data, matrix.bias)
        if low_rank:
            for slot, rank in enumerate(low_rank.ranks.tolist()):
                ours = self.state.tokens[: len(x), ADAPTER] == slot
                y[ours] += x[ours] @ low_rank.down[slot, :rank].T @ low_rank.up[:, slot, :rank].T
        return y


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return (logits / softcap).tanh().mul(softcap) if softcap else logits


def _rounded(x: Tensor, activations: Fp8Activations) -> Tensor:
    groups = x.unflatten(1, (-1, 128 if activations.scaling == "group" else x.shape[1]))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12) / E4M3_MAX
    if activations.scaling == "static":
        scales = torch.full_like(scales, activations.scale)
    return to_e4m3(groups * scales.reciprocal()).float().mul(scales).flatten(1)
