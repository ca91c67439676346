"""AWQ's GEMM layout: codes and zero points both packed along the outputs, and interleaved within a word."""

from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from oarlock.checkpoint.dialects.dialect import Part
from oarlock.checkpoint.dialects.int_grid import IntGrid, check_scheme
from oarlock.checkpoint.fields import parse, unsupported
from oarlock.checkpoint.tensors import FLOATS, WORDS, Tensors
from oarlock.formats.packed_int import BITS, CODE_MASK, CODES_PER_WORD, PackedIntWeight, unpack, word_count

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


class _Config(Struct):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str = "gemm"  # The newer name of version.


class Awq:
    marker = "qweight"

    def __init__(self, values: dict[str, Any], where: str) -> None:
        config = parse(values, _Config, where)
        check_scheme(config.bits, config.group_size, where)
        if (version := (config.version or config.format).lower()) != "gemm":
            raise unsupported(where, "version", version, ["gemm"])
        self._group = config.group_size

    def read(self, tensors: Tensors, part: Part) -> PackedIntWeight:
        name, (rows, columns) = part.module, part.shape
        grid = IntGrid(part, self._group)
        words = tensors.read(f"{name}.qweight", WORDS, (columns, word_count(rows)), grid.stored_columns, grid.row_words)
        scales = tensors.read(f"{name}.scales", FLOATS, (grid.all_groups, rows), grid.groups, part.rows)
        zeros = tensors.read(f"{name}.qzeros", WORDS, (grid.all_groups, word_count(rows)), grid.groups, grid.row_words)
        zeros = unpack(zeros).unflatten(1, (-1, CODES_PER_WORD))[..., _NIBBLE_OF_OUTPUT].flatten(1)
        return grid.weight(grid.trim_rows(_pack_along_inputs(words)), scales.T, grid.trim_rows(zeros.T), tensors.dtype)


def _pack_along_inputs(words: Tensor) -> Tensor:
    """[inputs, outputs / 8] to [outputs, inputs / 8], a nibble at a time so that no temporary outgrows the words."""
    blocks = torch.nn.functional.pad(words, (0, 0, 0, -len(words) % CODES_PER_WORD)).unflatten(0, (-1, CODES_PER_WORD))
    shifts = torch.arange(0, 32, BITS, dtype=torch.int32, device=words.device)[:, None]
    outputs = [
        (((blocks >> nibble * BITS) & CODE_MASK) << shifts).sum(1, dtype=torch.int32) for nibble in _NIBBLE_OF_OUTPUT
    ]
    return torch.stack(outputs, dim=-1).flatten(1).T
