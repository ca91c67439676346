"""AWQ's GEMM layout: codes and zero points both packed along the outputs, and interleaved within a word."""

from typing import Any

import torch
from msgspec import Struct

from oarlock.models.fields import parse, unsupported
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.grid import Grid
from oarlock.weights.dialects.integers import (
    check_scheme,
    integer_recipe,
    integer_weight,
    row_words,
    spread_rows,
    trim_rows,
    word_count,
)
from oarlock.weights.dialects.patterns import DynamicConfig
from oarlock.weights.dialects.recipe import Recipe
from oarlock.weights.formats.codes import pack, row_blocks
from oarlock.weights.formats.quantized import QuantizedWeight
from oarlock.weights.sources.tensors import FLOATS, WORDS, Tensors

_PLACES = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class _Config(Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str = "gemm"  # The newer name of version.


class Awq:
    markers = ("qweight",)

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self._configs = DynamicConfig(values, where, _check)

    def read(self, tensors: Tensors, part: Part) -> QuantizedWeight:
        name, (rows, columns), config = part.module, part.shape, self._configs[part.module]
        bits, grid = config.bits, Grid(part, tensors.device, config.group_size)
        width, wanted = word_count(rows, bits), row_words(part, bits)
        words = tensors.read(f"{name}.qweight", WORDS, (columns, width), grid.columns, wanted)
        codes = torch.cat([pack(spread_rows(block, bits, _PLACES[bits]), bits) for block in row_blocks(words.T)])
        scales = tensors.read(f"{name}.scales", FLOATS, (grid.all_groups, rows), grid.groups, part.rows)
        words = tensors.read(f"{name}.qzeros", WORDS, (grid.all_groups, width), grid.groups, wanted)
        zeros = trim_rows(spread_rows(words.T, bits, _PLACES[bits]), part, bits)
        return integer_weight(grid, bits, trim_rows(codes, part, bits), scales.T, zeros, not config.zero_point)

    def recipe(self, module: str) -> Recipe:
        config = self._configs[module]
        return integer_recipe(config.bits, config.group_size, not config.zero_point)


def _check(values: dict[str, Any], where: str) -> _Config:
    config = parse({new: values[old] for old, new in _OLD_KEYS.items() if old in values} | values, _Config, where)
    check_scheme(config.bits, config.group_size, where)
    if (version := (config.version or config.format).lower()) != "gemm":
        raise unsupported(where, "version", version, ["gemm"])
    return config
