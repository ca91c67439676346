"""`quant_method: mxfp4`, as gpt-oss is published: a row of codes is cut into blocks of 32."""

from typing import Any

from oarlock.core.arithmetic import ceil_div
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.grid import Grid
from oarlock.weights.dialects.recipe import MXFP4, Recipe
from oarlock.weights.dialects.scales import E8M0, read_scales
from oarlock.weights.formats.quantized import QuantizedWeight
from oarlock.weights.sources.tensors import BYTES, Tensors


class Mxfp4:
    markers = ("blocks",)

    def __init__(self, values: dict[str, Any], where: str) -> None:
        """It has no settings."""

    def read(self, tensors: Tensors, part: Part) -> QuantizedWeight:
        grid, (rows, columns) = Grid(part, tensors.device, MXFP4.group), part.shape
        blocks = tensors.view(f"{part.module}.blocks", BYTES, (rows, ceil_div(columns, MXFP4.group), MXFP4.group // 2))
        scales = read_scales(tensors, f"{part.module}.scales", E8M0, grid)
        return grid.weight(MXFP4.code, grid.take_codes(blocks.flatten(1), 4), scales, table=MXFP4.table)

    def recipe(self, module: str) -> Recipe | None:
        return MXFP4 if ".experts." in module else None
