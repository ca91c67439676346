"""MLX: each row is one stream of codes, affine integers or small floats."""

from typing import Any, Literal

import torch
from msgspec import Struct

from oarlock.models.fields import parse, unsupported
from oarlock.models.names import setting_of
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.grid import Grid, check_group
from oarlock.weights.dialects.integers import word_count
from oarlock.weights.dialects.recipe import MXFP4, MXFP8, NVFP4, Recipe
from oarlock.weights.dialects.scales import read_scales
from oarlock.weights.formats.codes import pack, row_blocks, unpack
from oarlock.weights.formats.quantized import Code, QuantizedWeight
from oarlock.weights.sources.tensors import BYTES, FLOATS, Tensors

_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
_FLOAT_MODES = {"mxfp4": MXFP4, "mxfp8": MXFP8, "nvfp4": NVFP4}


class _Config(Struct):
    mode: Literal["affine", "mxfp4", "mxfp8", "nvfp4"] = "affine"
    bits: int = 4
    group_size: int = 64


class Mlx:
    markers = ("scales",)

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self._default = _check(values, where)
        # A module's own settings replace the checkpoint's: one that names no mode is affine.
        self._by_module = {
            name: _check(own, f"{where}: {name}") for name, own in values.items() if isinstance(own, dict)
        }

    def read(self, tensors: Tensors, part: Part) -> QuantizedWeight:
        name, (rows, columns) = part.module, part.shape
        recipe = self.recipe(name)
        code, grid = recipe.code, Grid(part, tensors.device, recipe.group)
        bits = self._config(name).bits if code.is_integer else code.bits
        codes = grid.take_codes(tensors.view(f"{name}.weight", ("U32",), (rows, word_count(columns, bits))), bits)
        if recipe.scale_type is not None:
            scales = read_scales(tensors, f"{name}.scales", BYTES, grid).view(recipe.scale_type)
            return grid.weight(code, codes, scales, table=recipe.table)
        if bits != code.bits:
            codes = torch.cat([pack(unpack(block, bits), code.bits) for block in row_blocks(codes)])
        scales, offsets = (read_scales(tensors, f"{name}.{each}", FLOATS, grid) for each in ("scales", "biases"))
        return grid.weight(code, codes, scales, offsets=offsets)

    def recipe(self, module: str) -> Recipe:
        config = self._config(module)
        affine = Recipe(Code.UINT4 if config.bits <= 4 else Code.UINT8, config.group_size, offsets=True)
        return _FLOAT_MODES.get(config.mode, affine)

    def _config(self, module: str) -> _Config:
        return setting_of(module, self._by_module) or self._default


def _check(values: dict[str, Any], where: str) -> _Config:
    config = parse(values, _Config, where)
    if config.bits not in _AFFINE_BITS:
        raise unsupported(where, "bits", config.bits, _AFFINE_BITS)
    check_group(config.group_size, where)
    return config
