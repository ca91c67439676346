"""Where a part of a packed integer weight lies among the words and groups of the whole."""

import torch
from torch import Tensor

from oarlock.checkpoint.dialects.dialect import Part
from oarlock.checkpoint.fields import unsupported
from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.core.errors import CheckpointError
from oarlock.formats.packed_int import BITS, CODES_PER_WORD, GROUP_UNIT, SYMMETRIC_ZERO, PackedIntWeight

PER_CHANNEL = -1  # As a group size.


def check_scheme(bits: int, group: int, where: str) -> None:
    if bits != BITS:
        raise CheckpointError(f"{where}: {bits}-bit weights are not supported, only {BITS}-bit")
    if group != PER_CHANNEL and (group < 1 or group % GROUP_UNIT):
        raise unsupported(where, "group_size", group, [f"multiples of {GROUP_UNIT}", f"or {PER_CHANNEL} (per channel)"])


def group_count(columns: int, group: int) -> int:
    return 1 if group == PER_CHANNEL else ceil_div(columns, group)


def _covering(items: range, unit: int) -> range:
    return range(items.start // unit, ceil_div(items.stop, unit))


class IntGrid:
    def __init__(self, part: Part, group: int) -> None:
        columns = part.columns
        if columns.start % CODES_PER_WORD:
            raise CheckpointError(
                f"{part.module} is quantized and cannot be split at input {columns.start}, "
                f"which is not a multiple of {CODES_PER_WORD}; use another number of GPUs"
            )
        self._part = part
        self.all_groups = group_count(part.shape[1], group)
        if self.all_groups == 1:
            self._group, self._lead, self.groups = round_up(len(columns), 128), 0, range(1)
        else:
            self._group, self._lead, self.groups = group, columns.start % group, _covering(columns, group)
        self.stored_columns = range(columns.start - self._lead, columns.stop)
        self.column_words = _covering(self.stored_columns, CODES_PER_WORD)
        self.row_words = _covering(part.rows, CODES_PER_WORD)

    def trim_rows(self, tensor: Tensor) -> Tensor:
        """From the rows that `row_words` hold to the part's own."""
        return tensor.narrow(0, self._part.rows.start % CODES_PER_WORD, len(self._part.rows))

    def weight(self, codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> PackedIntWeight:
        """Each tensor has the part's rows as dimension 0. Only float32 scales are narrowed to `dtype`."""
        zeros = None if zeros is None or bool((zeros == SYMMETRIC_ZERO).all()) else _compact(zeros)
        scales = scales.to(dtype) if scales.dtype == torch.float32 else scales
        return PackedIntWeight(
            _compact(codes), _compact(scales), zeros, self._group, self._lead, len(self._part.columns)
        )


def _compact(tensor: Tensor) -> Tensor:
    # Unlike contiguous(), this also gives an aligned start, and plain strides to dimensions of size 1.
    return tensor.clone(memory_format=torch.contiguous_format)
