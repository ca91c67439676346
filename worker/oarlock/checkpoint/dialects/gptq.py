"""GPTQ, versions 1 and 2: codes packed along the inputs, and zero points along the outputs."""

from typing import Any

import torch
from msgspec import Struct

from oarlock.checkpoint.dialects.dialect import Part
from oarlock.checkpoint.dialects.int_grid import PER_CHANNEL, IntGrid, check_scheme
from oarlock.checkpoint.fields import parse, refuse_features, unsupported
from oarlock.checkpoint.tensors import FLOATS, INTEGERS, WORDS, Tensors
from oarlock.formats.packed_int import PackedIntWeight, unpack, word_count

# Version 1 takes 1 from every zero point by subtracting from whole words, so a zero point of 0 borrows from the next.
# Adding to whole words carries it back.
_ZERO_OFFSETS = {"gptq": 0x11111111, "gptq_v2": 0}
_UNSUPPORTED = {"is_marlin_format": "the Marlin layout", "rotation": "a rotation", "adapter": "a built-in adapter"}


class _Config(Struct):
    bits: int
    group_size: int = 128
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"  # The newer name of checkpoint_format.


class Gptq:
    marker = "qweight"

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self._config = config = parse(values, _Config, where)
        check_scheme(config.bits, config.group_size, where)
        refuse_features(values, _UNSUPPORTED, where)
        layout = (config.checkpoint_format or config.format).lower()
        if layout not in _ZERO_OFFSETS:
            raise unsupported(where, "checkpoint_format", layout, _ZERO_OFFSETS)
        self._zero_offset = _ZERO_OFFSETS[layout]

    def read(self, tensors: Tensors, part: Part) -> PackedIntWeight:
        name, (rows, columns) = part.module, part.shape
        grid = IntGrid(part, self._config.group_size)
        codes = tensors.read(f"{name}.qweight", WORDS, (word_count(columns), rows), grid.column_words, part.rows)
        scales = tensors.read(f"{name}.scales", FLOATS, (grid.all_groups, rows), grid.groups, part.rows)
        zeros = tensors.read(f"{name}.qzeros", WORDS, (grid.all_groups, word_count(rows)), grid.groups, grid.row_words)
        if f"{name}.g_idx" in tensors or (self._config.desc_act and grid.all_groups > 1):
            self._check_order(tensors, f"{name}.g_idx", columns)
        return grid.weight(codes.T, scales.T, grid.trim_rows(unpack(zeros + self._zero_offset).T), tensors.dtype)

    def _check_order(self, tensors: Tensors, name: str, columns: int) -> None:
        groups = tensors.read(name, INTEGERS, (columns,))
        size = columns if self._config.group_size == PER_CHANNEL else self._config.group_size
        if (groups != torch.arange(columns, device=groups.device) // size).any():
            raise tensors.error(name, "reorders the groups: act-order (desc_act) is not supported")
