"""`quant_method: fp8`, with a scale for each block or for the whole tensor."""

from typing import Any, Literal

from msgspec import Struct

from oarlock.core.settings import Count
from oarlock.models.fields import parse
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.floats import FP8_SCALES, ROW, Scaling, fp8_recipe, read_fp8, skip_input_scales
from oarlock.weights.dialects.grid import check_group
from oarlock.weights.dialects.recipe import Recipe
from oarlock.weights.formats.quantized import QuantizedWeight
from oarlock.weights.sources.tensors import Tensors


class _Config(Struct):
    activation_scheme: Literal["dynamic", "static", "none"] | None = "dynamic"
    weight_block_size: tuple[Count, Count] | None = None


class Fp8:
    markers = FP8_SCALES

    def __init__(self, values: dict[str, Any], where: str) -> None:
        config = parse(values, _Config, where)
        self._block = config.weight_block_size or ROW
        check_group(self._block[1], f"{where}: weight_block_size")
        self._scaling: Scaling | None = None
        if config.activation_scheme == "static":
            self._scaling = "static"
        elif config.activation_scheme == "dynamic" and self._block[1] in (ROW[1], 128):
            self._scaling = "token" if self._block == ROW else "group"

    def read(self, tensors: Tensors, part: Part) -> QuantizedWeight:
        skip_input_scales(tensors, part.module)
        return read_fp8(tensors, part, self._block, self._scaling)

    def recipe(self, module: str) -> Recipe:
        return fp8_recipe(self._block, self._scaling)
