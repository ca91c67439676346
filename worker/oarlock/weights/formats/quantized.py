"""A weight of 4- or 8-bit codes. Every quantized dialect is read into this one format."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Literal

import torch
from torch import Tensor

from oarlock.weights.formats.codes import unpack

GROUP_UNIT = 16
COLUMN_OFFSET_UNIT = 8
_ROW_TENSORS = ("codes", "scales", "zeros", "offsets", "row_scales")


class Code(Enum):
    UINT4 = "int4"
    UINT8 = "int8"
    TABLE4 = "table4"  # An index into 16 values: NF4, or either kind of FP4.
    E4M3 = "e4m3"
    E5M2 = "e5m2"

    @property
    def bits(self) -> int:
        return 4 if self in (Code.UINT4, Code.TABLE4) else 8

    @property
    def is_integer(self) -> bool:
        return self in (Code.UINT4, Code.UINT8)


@dataclass(frozen=True, slots=True)
class Fp8Activations:
    """How a checkpoint declares that a weight's input is rounded to E4M3."""

    scaling: Literal["token", "group", "static"]  # A group is 128 columns of one token.
    scale: float = 1.0  # For "static".


@dataclass(frozen=True, slots=True, eq=False)
class QuantizedWeight:
    """Stored column p of row r, with g = p // group, is

        ((value(codes[r, p]) - zeros[r, g]) * scales[r, g] + offsets[r, g]) * row_scales[r].

    It is the weight's column p - column_offset, or with `order` its column order[p]. The offset keeps a shard that was
    cut inside a group on the groups' grid. Stored columns that are not the weight's hold any finite value.
    """

    code: Code
    codes: Tensor  # uint8 [rows, bytes]; of two 4-bit codes, the first is the low nibble.
    columns: int
    scales: Tensor | None = None  # [rows, groups] of any float type, E4M3 too; uint8 holds E8M0 exponents.
    group: int = 128  # A multiple of GROUP_UNIT.
    column_offset: int = 0  # A multiple of COLUMN_OFFSET_UNIT.
    zeros: Tensor | None = None  # uint8, for integer codes. Without these or offsets, every zero is 2^(bits - 1).
    offsets: Tensor | None = None  # Floats, for integer codes, in place of zeros.
    row_scales: Tensor | None = None  # float32 [rows]
    table: tuple[float, ...] | None = None  # For TABLE4.
    order: Tensor | None = None  # int32, a multiple of GROUP_UNIT long; -1 marks padding. Leaves no column_offset.
    activations: Fp8Activations | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.columns

    @property
    def stored_columns(self) -> int:
        return self.column_offset + self.columns if self.order is None else len(self.order)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those that have a row for each of the weight's."""
        return {name: tensor for name in _ROW_TENSORS if (tensor := getattr(self, name)) is not None}

    @property
    def layout(self) -> Hashable:
        """What two weights must share for their rows to be joined."""
        tensors = tuple((name, tensor.dtype, tensor.shape[1:]) for name, tensor in self.tensors.items())
        order = None if self.order is None else len(self.order) if self.order.is_meta else tuple(self.order.tolist())
        return self.code, self.columns, self.group, self.column_offset, self.table, self.activations, tensors, order

    def map_rows(self, fn: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        changed: dict[str, Any] = {name: fn(tensor) for name, tensor in self.tensors.items()}
        return replace(self, **changed)

    def float_scales(self) -> Tensor | None:
        if self.scales is not None and self.scales.dtype == torch.uint8:
            return torch.exp2(self.scales.float() - 127)
        return None if self.scales is None else self.scales.float()

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        def by_column(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(self.group, dim=1)[:, : self.stored_columns]

        values = self._code_values()[:, : self.stored_columns]
        if self.code.is_integer and self.offsets is None:
            values -= 2 ** (self.code.bits - 1) if self.zeros is None else by_column(self.zeros)
        if (scales := self.float_scales()) is not None:
            values *= by_column(scales)
        if self.offsets is not None:
            values += by_column(self.offsets)
        if self.row_scales is not None:
            values *= self.row_scales[:, None]
        if self.order is None:
            return values[:, self.column_offset :].to(dtype).contiguous()
        return values[:, self.order.argsort()[len(self.order) - self.columns :]].to(dtype)

    def _code_values(self) -> Tensor:
        if self.code in (Code.E4M3, Code.E5M2):
            return self.codes.view(torch.float8_e4m3fn if self.code is Code.E4M3 else torch.float8_e5m2).float()
        codes = unpack(self.codes, self.code.bits)
        return codes.float() if self.table is None else torch.tensor(self.table, device=codes.device)[codes.int()]
