"""Cuts a part out of a quantized weight, whichever way its columns fall into groups."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.models.fields import unsupported
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.formats.codes import pack, row_blocks, unpack
from oarlock.weights.formats.quantized import COLUMN_OFFSET_UNIT, GROUP_UNIT, Code, QuantizedWeight
from oarlock.weights.sources.tensors import copy_to

PER_CHANNEL = -1  # As a group size.


def check_group(group: int, where: str) -> None:
    if group != PER_CHANNEL and (group < 1 or group % COLUMN_OFFSET_UNIT):
        raise unsupported(
            where, "group_size", group, [f"multiples of {COLUMN_OFFSET_UNIT}", f"or {PER_CHANNEL} (per channel)"]
        )


def group_count(columns: int, group: int) -> int:
    return 1 if group == PER_CHANNEL else ceil_div(columns, group)


def shuffled_groups(columns: int, group: int, seed: int = 0) -> Tensor:
    """Each column's group, in a made-up act-order."""
    return torch.randperm(columns, generator=torch.Generator().manual_seed(seed)) // group


@lru_cache(16)
def _plain_groups(columns: int, group: int) -> Tensor:
    return torch.arange(columns) // group


def covering(items: range, unit: int) -> range:
    return range(items.start // unit, ceil_div(items.stop, unit))


class Grid:
    """Says which `columns` and `groups` of the whole a part needs, and makes a weight of them."""

    def __init__(self, part: Part, device: torch.device, group: int, group_of: Tensor | None = None) -> None:
        """`group_of`, on the CPU, has the group of every column of an act-order weight."""
        columns, width = part.columns, part.shape[1]
        self.part, self.all_groups = part, group_count(width, group)
        self._device, self._per_channel = device, group == PER_CHANNEL
        self._order: Tensor | None = None
        if self.all_groups == 1:
            group, group_of = round_up(width, 128), None
        shuffled = group_of is not None and not torch.equal(group_of.long(), _plain_groups(width, group))
        if columns.start % COLUMN_OFFSET_UNIT or group % GROUP_UNIT or shuffled:
            group_of = _plain_groups(width, group) if group_of is None else group_of.long()
            self._lead, self.groups = columns.start % COLUMN_OFFSET_UNIT, range(self.all_groups)
            self._order, self._group, self._sources = _sort_columns(group_of[columns.start : columns.stop], group)
        elif self.all_groups == 1:
            self._group, self._lead, self.groups = round_up(len(columns), 128), 0, range(1)
        else:
            self._group, self._lead, self.groups = group, columns.start % group, covering(columns, group)
        self.columns = range(columns.start - self._lead, columns.stop)

    def take(self, whole: Tensor, first: range, second: range) -> Tensor:
        return copy_to(self._device, whole[first.start : first.stop, second.start : second.stop])

    def take_codes(self, whole: Tensor, bits: int) -> Tensor:
        """From rows that are each one stream of codes, in elements of any type."""
        stream = range(self.columns.start * bits // 8, ceil_div(self.columns.stop * bits, 8))
        return self.take(whole.view(torch.uint8), self.part.rows, stream)

    def take_groups(self, whole: Tensor, block_rows: int = 1) -> Tensor:
        """From [rows / block_rows, all_groups], repeating a block's values for each of its rows."""
        rows = self.part.rows
        blocks = self.take(whole, covering(rows, block_rows), self.groups)
        return blocks[:, None].expand(-1, block_rows, -1).flatten(0, 1).narrow(0, rows.start % block_rows, len(rows))

    def weight(self, code: Code, codes: Tensor, scales: Tensor, **fields: Any) -> QuantizedWeight:
        """Tensors have the part's rows, and this grid's columns or groups. `fields` are the weight's other ones."""
        codes = codes[:, : ceil_div(len(self.columns) * code.bits, 8)]
        weight = QuantizedWeight(code, codes, len(self.part.columns), scales, self._group, self._lead, **fields)
        if self._order is not None:
            weight = _reorder(weight, self._order.to(self._device), self._sources.to(self._device))
        elif self._per_channel and weight.tensors.keys() == {"codes", "scales"}:
            row_scales = weight.float_scales()
            assert row_scales is not None
            weight = replace(weight, scales=None, group=128, row_scales=row_scales[:, 0])
        return weight.map_rows(self._compact)

    def _compact(self, tensor: Tensor) -> Tensor:
        """Copies a view, and spares a tensor that already fills its memory on the device."""
        plain_strides = (*tensor.shape[1:], 1)
        fills = tensor.stride() == plain_strides and tensor.untyped_storage().nbytes() == tensor.nbytes
        return tensor.to(self._device) if fills else copy_to(self._device, tensor)


def _sort_columns(group_of: Tensor, group: int) -> tuple[Tensor, int, Tensor]:
    """The order of the columns by group, the stored groups' size, and the original group of each stored one."""
    sorted_groups, columns = group_of.sort(stable=True)
    present, ranks, counts = sorted_groups.unique_consecutive(return_inverse=True, return_counts=True)
    padded = (counts + GROUP_UNIT - 1) // GROUP_UNIT * GROUP_UNIT
    padding = padded - counts
    order = torch.full((int(padded.sum()),), -1, dtype=torch.int32)
    order[torch.arange(len(columns)) + (padding.cumsum(0) - padding)[ranks]] = columns.int()
    if group % GROUP_UNIT == 0 and (counts[:-1] == group).all() and counts[-1] <= group:
        return order, group, present
    return order, GROUP_UNIT, present.repeat_interleave(padded // GROUP_UNIT)


def _reorder(weight: QuantizedWeight, order: Tensor, sources: Tensor) -> QuantizedWeight:
    """Inputs stay in 16 bits, since their FP8 groups would no longer line up with the weight's."""
    bits, columns = weight.code.bits, order.clamp(min=0) + weight.column_offset
    codes = torch.cat([pack(unpack(block, bits)[:, columns], bits) for block in row_blocks(weight.codes)])
    by_group: dict[str, Any] = {
        name: tensor[:, sources] for name, tensor in weight.tensors.items() if name in ("scales", "zeros", "offsets")
    }
    return replace(weight, codes=codes, column_offset=0, order=order, activations=None, **by_group)
