"""compressed-tensors: integers, packed or a byte each, FP8 and FP4."""

from typing import Any

import torch
from torch import Tensor

from oarlock.weights.dialects.compressed_schemes import Rounding, Schemes
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.floats import fp8_recipe, read_fp4, read_fp8, read_global_scales, skip_input_scales
from oarlock.weights.dialects.grid import Grid
from oarlock.weights.dialects.integers import (
    integer_recipe,
    integer_weight,
    ordered_grid,
    row_words,
    spread_rows,
    trim_rows,
    word_count,
)
from oarlock.weights.dialects.recipe import MXFP4, MXFP8, NVFP4, Recipe
from oarlock.weights.dialects.scales import read_scales
from oarlock.weights.formats.codes import pack
from oarlock.weights.formats.quantized import QuantizedWeight
from oarlock.weights.sources.tensors import FLOATS, INTEGERS, WORDS, Tensors


class CompressedTensors:
    markers = ("weight_scale",)

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self._schemes = Schemes(values, where)

    def read(self, tensors: Tensors, part: Part) -> QuantizedWeight:
        name = f"{part.module}.weight"
        if (scheme := self._schemes.only or self._schemes.find(part.module)) is None:
            raise tensors.error(f"{name}_scale", "belongs to a module that no entry of config_groups targets")
        if f"{name}_shape" in tensors:
            shape = tensors.view(f"{name}_shape", INTEGERS)
            if shape.tolist() != list(part.shape) and not tensors.is_blank(shape):
                raise tensors.error(f"{name}_shape", f"does not hold the expected {list(part.shape)}")
        skip_input_scales(tensors, part.module)
        weights = scheme.weights
        if weights.type == "int":
            return _read_integers(tensors, part, weights)
        tensors.skip(f"{name}_zero_point")  # Early versions save zeros for symmetric weights.
        if weights.num_bits == 8:
            return read_fp8(tensors, part, weights.block, scheme.fp8_scaling)
        nvfp4 = weights.strategy == "tensor_group"
        global_scales = read_global_scales(tensors, f"{name}_global_scale", part).reciprocal() if nvfp4 else None
        return read_fp4(tensors, part, "weight_packed", weights.block[1], global_scales)

    def recipe(self, module: str) -> Recipe | None:
        if (scheme := self._schemes.find(module)) is None:
            return None
        weights = scheme.weights
        if weights.type == "int":
            return integer_recipe(weights.num_bits, weights.block[1], weights.symmetric, weights.reorders)
        if weights.num_bits == 4:
            return NVFP4 if weights.strategy == "tensor_group" else MXFP4
        return MXFP8 if weights.block == (1, MXFP8.group) else fp8_recipe(weights.block, scheme.fp8_scaling, None)


def _read_integers(tensors: Tensors, part: Part, weights: Rounding) -> QuantizedWeight:
    name, (rows, columns), bits = f"{part.module}.weight", part.shape, weights.num_bits
    block_rows, group = weights.block
    grid = ordered_grid(tensors, part, group, f"{name}_g_idx", required=weights.reorders)
    if name in tensors:
        codes = pack(_unsigned(grid.take_codes(tensors.view(name, ("I8",), part.shape), 8), bits), bits)
    else:
        codes = grid.take_codes(tensors.view(f"{name}_packed", WORDS, (rows, word_count(columns, bits))), bits)
    scales = read_scales(tensors, f"{name}_scale", FLOATS, grid, block_rows)
    zeros = None
    if f"{name}_zero_point" in tensors or not weights.symmetric:
        zeros = _read_zeros(tensors, f"{name}_zero_point", grid, weights)
    return integer_weight(grid, bits, codes, scales, zeros, weights.symmetric)


def _read_zeros(tensors: Tensors, name: str, grid: Grid, weights: Rounding) -> Tensor:
    part, bits = grid.part, weights.num_bits
    if tensors.view(name, ("I8", *WORDS)).dtype == torch.int8:  # As early versions save them.
        return _unsigned(read_scales(tensors, name, ("I8",), grid, weights.block[0]), bits)
    shape = (word_count(part.shape[0], bits), grid.all_groups)
    words = tensors.read(name, WORDS, shape, row_words(part, bits), grid.groups)
    return trim_rows(spread_rows(words, bits), part, bits)


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    middle: int = 2 ** (bits - 1)
    return signed.view(torch.uint8) + middle  # Wraps around.
