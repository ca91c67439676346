"""One projection's share of the pool of LoRA adapters."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from oarlock.core.arithmetic import round_up
from oarlock.kernels.operands import VEC8, LoraPool, Matrix
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.linear import Linear, take_rows
from oarlock.weights.formats.lora import Adapter


class LoraSlots:
    def __init__(
        self,
        context: RankContext,
        parts: Sequence[Linear],
        matrix: Matrix,
        row_order: Tensor | None,
        column_order: Tensor | None,
    ) -> None:
        """The orders are those in which `matrix` holds the parts' rows and columns."""
        self._parts = [(part.name, part.rows, part.columns) for part in parts]
        self._row_order = row_order
        self._column_order = column_order
        slots, width = context.settings.adapter_slots, round_up(len(parts) * context.settings.max_lora_rank, VEC8)
        zeros = partial(torch.zeros, dtype=context.ops.dtype, device=context.buffers.device)
        lora_a, lora_b = zeros(slots, width, matrix.columns), zeros(matrix.rows, slots, width)
        self.pool = LoraPool(lora_a, lora_b, zeros(slots, dtype=torch.int32))
        context.ops.reserve_lora(slots, width)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.pool)

    def load(self, slot: int, adapter: Adapter) -> None:
        """The parts' low-rank weights become one, whose lora_b is block diagonal."""
        pool, a_parts, b_parts = self.pool, [], []
        for name, rows, columns in self._parts:
            if name in adapter:
                a_parts.append(adapter[name].lora_a[:, columns.start : columns.stop])
                b_parts.append(adapter[name].lora_b[rows.start : rows.stop])
            else:
                a_parts.append(torch.empty(0, len(columns)))
                b_parts.append(torch.empty(len(rows), 0))
        lora_a = torch.cat(a_parts).to(pool.lora_a)
        lora_b = torch.block_diag(*(part.to(pool.lora_b) for part in b_parts))
        if self._column_order is not None:
            lora_a = take_rows(lora_a.T, self._column_order).T
        if self._row_order is not None:
            lora_b = take_rows(lora_b, self._row_order)
        rank, columns_used = lora_a.shape
        pool.lora_a[slot].zero_()[:rank, :columns_used] = lora_a
        pool.lora_b[:, slot].zero_()[:, :rank] = lora_b
        pool.ranks[slot].fill_(round_up(rank, VEC8))
