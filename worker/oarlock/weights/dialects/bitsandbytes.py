"""bitsandbytes' NF4 and FP4: a table of 16 values, and a scale for each block of the flattened weight."""

from math import gcd, prod
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.core.settings import Count
from oarlock.models.fields import parse, refuse_features
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.grid import Grid, covering
from oarlock.weights.dialects.recipe import NORMAL_FLOAT4, Recipe
from oarlock.weights.formats.quantized import COLUMN_OFFSET_UNIT, Code, QuantizedWeight
from oarlock.weights.sources.tensors import BYTES, FLOATS, Tensors

_NESTED_BLOCKSIZE = 256


class _Config(msgspec.Struct):
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "fp4"


class _State(msgspec.Struct):
    shape: tuple[int, int]
    blocksize: Count
    nested_blocksize: Count | None = None  # Set where the scales are quantized too.
    nested_offset: float = 0.0


class BitsAndBytes:
    markers = ("weight.absmax",)

    def __init__(self, values: dict[str, Any], where: str) -> None:
        refuse_features(values, {"load_in_8bit": "LLM.int8"}, where)
        self._kind = parse(values, _Config, where).bnb_4bit_quant_type

    def read(self, tensors: Tensors, part: Part) -> QuantizedWeight:
        name, (rows, columns) = f"{part.module}.weight", part.shape
        state = _read_state(tensors, name, self._kind, part)
        # A block may run on into the next row, but no group of this size crosses the end of either.
        group = gcd(state.blocksize, columns)
        if group % COLUMN_OFFSET_UNIT:
            raise tensors.error(name, f"has a width or a blocksize that is not a multiple of {COLUMN_OFFSET_UNIT}")
        stream = tensors.view(name, BYTES + FLOATS + ("I8",)).flatten().view(torch.uint8)
        if len(stream) != rows * columns // 2:
            raise tensors.error(name, f"has {len(stream)} bytes, expected {rows * columns // 2}")
        grid = Grid(part, tensors.device, group)
        high_first = grid.take_codes(stream.view(rows, -1), 4)
        scales = _read_scales(tensors, name, state, grid, group)
        values = tensors.view(f"{name}.quant_map", FLOATS, (16,))
        table = NORMAL_FLOAT4.table if tensors.is_blank(values) else tuple(values.tolist())
        return grid.weight(Code.TABLE4, high_first >> 4 | high_first << 4, scales, table=table)

    def recipe(self, module: str) -> Recipe:
        return NORMAL_FLOAT4  # FP4 differs only in its table.


def _read_state(tensors: Tensors, weight: str, kind: str, part: Part) -> _State:
    name = f"{weight}.quant_state.bitsandbytes__{kind}"
    if tensors.is_blank(text := tensors.view(name, BYTES)):
        blocksize = ceil_div(prod(part.shape), prod(tensors.shape(f"{weight}.absmax")))
        return _State(part.shape, blocksize, _NESTED_BLOCKSIZE if f"{weight}.nested_absmax" in tensors else None)
    try:
        state = msgspec.json.decode(bytes(text.flatten().tolist()), type=_State)
    except msgspec.DecodeError as error:
        raise tensors.error(name, f"is not a quantization state: {error}") from error
    if state.shape != part.shape:
        raise tensors.error(name, f"holds the shape {list(state.shape)}, expected {list(part.shape)}")
    return state


def _read_scales(tensors: Tensors, name: str, state: _State, grid: Grid, group: int) -> Tensor:
    rows, (height, width), nested = grid.part.rows, state.shape, state.nested_blocksize
    count = ceil_div(height * width, state.blocksize)
    blocks = covering(range(rows.start * width, rows.stop * width), state.blocksize)
    scales = tensors.read(f"{name}.absmax", FLOATS if nested is None else BYTES, (count,), blocks)
    if nested is not None:
        table = tensors.read(f"{name}.nested_quant_map", FLOATS, (256,))
        outer = tensors.read(f"{name}.nested_absmax", FLOATS, (ceil_div(count, nested),))
        scales = table[scales.int()] * outer.repeat_interleave(nested)[blocks.start : blocks.stop] + state.nested_offset
    by_group = scales.repeat_interleave(state.blocksize // group)
    by_row = by_group.narrow(0, rows.start * width % state.blocksize // group, len(rows) * grid.all_groups)
    return by_row.view(len(rows), -1)[:, grid.groups.start : grid.groups.stop]
