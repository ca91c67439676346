"""GPTQ: codes packed along the inputs, and zero points along the outputs."""

from typing import Any

import torch
from msgspec import Struct

from oarlock.models.fields import parse, refuse_features, unsupported
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.grid import covering
from oarlock.weights.dialects.integers import (
    check_scheme,
    integer_recipe,
    integer_weight,
    ordered_grid,
    row_words,
    spread_rows,
    trim_rows,
    word_count,
)
from oarlock.weights.dialects.patterns import DynamicConfig
from oarlock.weights.dialects.recipe import Recipe
from oarlock.weights.formats.quantized import QuantizedWeight
from oarlock.weights.sources.tensors import FLOATS, WORDS, Tensors, copy_to

_LAYOUTS = ("gptq", "gptq_v2")
# Version 1 takes 1 from every zero point by subtracting from whole words, so a zero point of 0 borrows from the next.
# Adding to whole words carries it back.
_ONES = {4: 0x11111111, 8: 0x01010101}
_UNSUPPORTED = {"is_marlin_format": "the Marlin layout", "rotation": "a rotation", "adapter": "a built-in adapter"}


class _Config(Struct):
    bits: int
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str = "gptq"  # The newer name of checkpoint_format.

    @property
    def layout(self) -> str:
        return (self.checkpoint_format or self.format).lower()


class Gptq:
    markers = ("qweight",)

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self._configs = DynamicConfig(values, where, _check)

    def read(self, tensors: Tensors, part: Part) -> QuantizedWeight:
        name, (rows, columns), config = part.module, part.shape, self._configs[part.module]
        bits = config.bits
        grid = ordered_grid(tensors, part, config.group_size, f"{name}.g_idx", required=config.desc_act)
        column_words = covering(grid.columns, 32 // bits)
        words = tensors.read(f"{name}.qweight", WORDS, (word_count(columns, bits), rows), column_words, part.rows)
        codes = copy_to(tensors.device, words.T).view(torch.uint8)
        scales = tensors.read(f"{name}.scales", FLOATS, (grid.all_groups, rows), grid.groups, part.rows)
        shape = (grid.all_groups, word_count(rows, bits))
        words = tensors.read(f"{name}.qzeros", WORDS, shape, grid.groups, row_words(part, bits))
        zeros = spread_rows(words.T + (_ONES[bits] if config.layout == "gptq" else 0), bits)
        return integer_weight(grid, bits, codes, scales.T, trim_rows(zeros, part, bits), config.sym)

    def recipe(self, module: str) -> Recipe:
        config = self._configs[module]
        return integer_recipe(config.bits, config.group_size, config.sym, config.desc_act)


def _check(values: dict[str, Any], where: str) -> _Config:
    config = parse(values, _Config, where)
    check_scheme(config.bits, config.group_size, where)
    refuse_features(values, _UNSUPPORTED, where)
    if config.layout not in _LAYOUTS:
        raise unsupported(where, "checkpoint_format", config.layout, _LAYOUTS)
    return config
