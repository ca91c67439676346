"""MLX: each row is one stream of codes, affine integers or small floats."""

from typing import Any, Literal

import torch
from msgspec import Struct

from oarlock.checkpoint.dialects.dialect import Part
from oarlock.checkpoint.dialects.grid import Grid, check_group
from oarlock.checkpoint.dialects.integers import word_count
from oarlock.checkpoint.dialects.scales import read_scales
from oarlock.checkpoint.fields import parse, unsupported
from oarlock.checkpoint.tensors import BYTES, FLOATS, Tensors
from oarlock.formats.codes import E2M1, pack, row_blocks, unpack
from oarlock.formats.quantized import Code, QuantizedWeight

_AFFINE_BITS = (2, 3, 4, 5, 6, 8)
# Each mode's code, group size and type of scales.
_FLOAT_MODES = {
    "mxfp4": (Code.TABLE4, 32, torch.uint8),
    "mxfp8": (Code.E4M3, 32, torch.uint8),
    "nvfp4": (Code.TABLE4, 16, torch.float8_e4m3fn),
}


class _Config(Struct):
    mode: Literal["affine", "mxfp4", "mxfp8", "nvfp4"] = "affine"
    bits: int = 4
    group_size: int = 64


class Mlx:
    marker = "scales"

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self._default = _check(values, where)
        # A module's own settings replace the checkpoint's: one that names no mode is affine.
        self._by_module = {
            name: _check(own, f"{where}: {name}") for name, own in values.items() if isinstance(own, dict)
        }

    def read(self, tensors: Tensors, part: Part) -> QuantizedWeight:
        name, (rows, columns) = part.module, part.shape
        config = self._by_module.get(name, self._default)
        affine = (Code.UINT4 if config.bits <= 4 else Code.UINT8, config.group_size, None)
        code, group, scale_type = _FLOAT_MODES.get(config.mode, affine)
        bits, grid = config.bits if code.is_integer else code.bits, Grid(part, tensors.device, group)
        codes = grid.take_codes(tensors.view(f"{name}.weight", ("U32",), (rows, word_count(columns, bits))), bits)
        if scale_type is not None:
            scales = read_scales(tensors, f"{name}.scales", BYTES, grid).view(scale_type)
            return grid.weight(code, codes, scales, table=E2M1 if code is Code.TABLE4 else None)
        if bits != code.bits:
            codes = torch.cat([pack(unpack(block, bits), code.bits) for block in row_blocks(codes)])
        scales, offsets = (read_scales(tensors, f"{name}.{each}", FLOATS, grid) for each in ("scales", "biases"))
        return grid.weight(code, codes, scales, offsets=offsets)


def _check(values: dict[str, Any], where: str) -> _Config:
    config = parse(values, _Config, where)
    if config.bits not in _AFFINE_BITS:
        raise unsupported(where, "bits", config.bits, _AFFINE_BITS)
    check_group(config.group_size, where)
    return config
