"""One product of a step: its weight, any decode copy, and its share of the adapter pool."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from oarlock.core.arithmetic import round_up
from oarlock.kernels.cuda.matmul.planner import choose_kernel, choose_matrix
from oarlock.kernels.operands import VEC8, LoraPool, Matmul, MatmulInput, Matrix
from oarlock.kernels.state import StepShape
from oarlock.models.layers.context import RankContext
from oarlock.weights.formats.decode_copies import DRAFT_BITS, FP8_COPY_BITS, make_copy, make_draft
from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.formats.lora import Adapter
from oarlock.weights.formats.quantized import QuantizedWeight
from oarlock.weights.formats.weight import Weight, concat_rows


@dataclass(frozen=True, slots=True)
class Linear:
    """One rank's part of a module, as read from the checkpoint."""

    name: str
    rows: range
    columns: range
    weight: Weight
    bias: Tensor | None = None

    @property
    def column_order(self) -> Tensor | None:
        return self.weight.order if isinstance(self.weight, QuantizedWeight) else None


def take_rows(tensor: Tensor, order: Tensor) -> Tensor:
    """Where the order has -1, a row of zeros."""
    return torch.cat((tensor, tensor.new_zeros(1, *tensor.shape[1:]))).index_select(0, order % (len(tensor) + 1))


class Projection:
    def __init__(
        self,
        context: RankContext,
        parts: Sequence[Linear],
        row_order: Tensor | None = None,
        *,
        sorted_input: bool = False,
        adaptable: bool = True,
        tokens: int | None = None,
        fine_draft: bool = False,
    ) -> None:
        """Joins parts of one input and one format.

        `row_order` rearranges their rows. With `sorted_input`, the input comes in an act-order weight's stored order.
        """
        backend, settings = context.backend, context.settings
        self._context = context
        self._parts = [(part.name, part.rows, part.columns) for part in parts]
        self._row_order = row_order
        self._gated = row_order is not None and len(parts) > 1
        self._fine_draft = fine_draft
        self.role = "+".join(part.name.rpartition(".")[2] for part in parts)

        weight = concat_rows([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
        biases = [part.bias for part in parts if part.bias is not None]
        bias = torch.cat(biases) if biases else None
        if row_order is not None:
            weight = weight.map_rows(partial(take_rows, order=row_order))
            bias = None if bias is None else take_rows(bias, row_order)
        if sorted_input and isinstance(weight, QuantizedWeight):
            weight = replace(weight, columns=weight.stored_columns - weight.column_offset, order=None)
        pack = partial(backend.ops.pack, bias=bias, tokens=tokens or context.limits.tokens)
        self.matrix, self.copy = pack(weight), None
        if settings.decode_weights and isinstance(weight, DenseWeight):
            self.copy = pack(make_copy(weight.values, settings.decode_weights))
        self.draft: Matrix | None = None
        self._column_order = parts[0].column_order if sorted_input else self.matrix.order

        self._lora = None
        if adaptable and (slots := settings.adapter_slots):
            width = round_up(len(parts) * settings.max_lora_rank, VEC8)
            zeros = partial(torch.zeros, dtype=backend.ops.dtype, device=context.buffers.device)
            down, up = zeros(slots, width, self.matrix.columns), zeros(self.matrix.rows, slots, width)
            self._lora = LoraPool(down, up, zeros(slots, dtype=torch.int32))
            backend.ops.reserve_lora(slots, width)

    @property
    def adapter_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._lora or ())

    @property
    def draft_bytes(self) -> int:
        """What `add_draft` takes. A weight that is already as small is its own draft."""
        matrix = self.matrix
        if matrix.packed if self._fine_draft else matrix.tiled:
            return 0
        return int(matrix.rows * matrix.columns * (FP8_COPY_BITS if self._fine_draft else DRAFT_BITS) / 8)

    def add_draft(self) -> None:
        backend, exact = self._context.backend, self.matrix
        if self.draft_bytes:
            values = backend.ops.unpack(exact)
            draft = backend.ops.pack(
                make_copy(values, "fp8") if self._fine_draft else make_draft(values), None, tokens=0
            )
            self.draft = replace(draft, bias=exact.bias, order=exact.order, inverse_perm=exact.inverse_perm)

    def matmul(self, step: StepShape) -> Matmul:
        matrix = choose_matrix(self.matrix, self.copy, self.draft, step)
        kernel = choose_kernel(matrix, self._gated, step.tokens, self._context.ops.kernels)
        return Matmul(matrix, kernel, self._lora if step.adapters else None)

    def __call__(self, x: MatmulInput, step: StepShape, out: Tensor) -> None:
        self._context.ops.matmul(x, self.matmul(step), out)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """The parts' low-rank weights become one, which is block diagonal."""
        if self._lora is None:
            return
        downs, ups = [], []
        for name, rows, columns in self._parts:
            if name in adapter:
                downs.append(adapter[name].lora_a[:, columns.start : columns.stop])
                ups.append(adapter[name].lora_b[rows.start : rows.stop])
            else:
                downs.append(torch.empty(0, len(columns)))
                ups.append(torch.empty(len(rows), 0))
        pool = self._lora
        down, up = torch.cat(downs).to(pool.lora_a), torch.block_diag(*(part.to(pool.lora_b) for part in ups))
        if self._column_order is not None:
            down = take_rows(down.T, self._column_order).T
        if self._row_order is not None:
            up = take_rows(up, self._row_order)
        pool.lora_a[slot].zero_()[: len(down), : down.shape[1]] = down
        pool.lora_b[:, slot].zero_()[:, : len(down)] = up
        pool.ranks[slot].fill_(round_up(len(down), VEC8))
