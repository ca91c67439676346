"""A weight of 4-bit codes, with a scale and a zero point for each group of a row's columns."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div

BITS = 4
CODES_PER_WORD = 32 // BITS
CODE_MASK = (1 << BITS) - 1
SYMMETRIC_ZERO = 1 << (BITS - 1)
GROUP_UNIT = 32


def word_count(codes: int) -> int:
    return ceil_div(codes, CODES_PER_WORD)


def unpack(words: Tensor) -> Tensor:
    """int32 [..., n] to uint8 [..., 8 n], lowest nibble first."""
    pairs = words.flatten().contiguous().view(torch.uint8)
    codes = torch.stack((pairs & CODE_MASK, pairs >> BITS), dim=-1)
    return codes.view(*words.shape[:-1], words.shape[-1] * CODES_PER_WORD)


@dataclass(frozen=True, slots=True, eq=False)
class PackedIntWeight:
    """W[r, c] = (code[r, lead + c] - zero[r, g]) * scale[r, g], where g = (lead + c) // group.

    The first `lead` stored columns are not part of the weight: they keep a shard that was cut inside a group on the
    groups' grid. They, and any codes that fill up a row's last word, may hold anything.
    """

    codes: Tensor  # int32 [rows, words], unsigned, lowest nibble first.
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None  # uint8 [rows, groups]; None when every zero is SYMMETRIC_ZERO.
    group: int  # A multiple of GROUP_UNIT.
    lead: int  # Less than group, and a multiple of CODES_PER_WORD.
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.columns

    @property
    def layout(self) -> Hashable:
        """What two weights must share for their rows to be joined."""
        return self.scales.dtype, self.zeros is None, self.group, self.lead, self.columns

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {"codes": self.codes, "scales": self.scales} | ({} if self.zeros is None else {"zeros": self.zeros})

    def map_rows(self, fn: Callable[[Tensor], Tensor]) -> "PackedIntWeight":
        zeros = None if self.zeros is None else fn(self.zeros)
        return replace(self, codes=fn(self.codes), scales=fn(self.scales), zeros=zeros)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        rows, groups = self.scales.shape
        codes = unpack(self.codes)
        codes = torch.nn.functional.pad(codes, (0, groups * self.group - codes.shape[1]))
        values = codes.view(rows, groups, self.group).float()
        values -= SYMMETRIC_ZERO if self.zeros is None else self.zeros[..., None]
        values *= self.scales[..., None]
        return values.flatten(1)[:, self.lead : self.lead + self.columns].to(dtype).contiguous()
