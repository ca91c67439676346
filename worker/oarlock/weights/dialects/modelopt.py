"""NVIDIA ModelOpt, which names one algorithm for the checkpoint or one for each module."""

from typing import Any

from msgspec import Struct

from oarlock.models.fields import parse, unsupported
from oarlock.models.names import setting_of
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.floats import (
    ROW,
    Block,
    Scaling,
    fp8_recipe,
    read_fp4,
    read_fp8,
    read_global_scales,
    skip_input_scales,
)
from oarlock.weights.dialects.recipe import MXFP4, MXFP8, NVFP4, Recipe
from oarlock.weights.formats.quantized import QuantizedWeight
from oarlock.weights.sources.tensors import Tensors

_FP8: dict[str, tuple[Block, Scaling | None]] = {
    "FP8": (ROW, "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": (ROW, "token"),
    "FP8_PB_WO": ((128, 128), None),
    "MXFP8": ((1, 32), None),
}
_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_MXFP4 = ("MXFP4", "W4A8_MXFP4_FP8")


class _Layer(Struct):
    quant_algo: str


class _Config(Struct):
    quant_algo: str | None = None  # None where only the KV cache was calibrated.
    quantized_layers: dict[str, _Layer] = {}


class ModelOpt:
    markers = ("weight_scale",)

    def __init__(self, values: dict[str, Any], where: str) -> None:
        config = parse(values, _Config, where)
        self._by_module = {name: _check(layer.quant_algo, where) for name, layer in config.quantized_layers.items()}
        algorithm = config.quant_algo
        self._default = None if algorithm is None or algorithm == "MIXED_PRECISION" else _check(algorithm, where)

    def read(self, tensors: Tensors, part: Part) -> QuantizedWeight:
        name = part.module
        if (algorithm := self._algorithm(name)) is None:
            raise tensors.error(f"{name}.weight_scale", "belongs to a module with no quant_algo")
        skip_input_scales(tensors, name)
        if algorithm in _NVFP4:
            return read_fp4(
                tensors, part, "weight", NVFP4.group, read_global_scales(tensors, f"{name}.weight_scale_2", part)
            )
        if algorithm in _MXFP4:
            return read_fp4(tensors, part, "weight", MXFP4.group, None)
        block, scaling = _FP8[algorithm]
        weight_only = scaling == "static" and f"{name}.input_scale" not in tensors
        return read_fp8(tensors, part, block, None if weight_only else scaling)

    def recipe(self, module: str) -> Recipe | None:
        if (algorithm := self._algorithm(module)) is None:
            return None
        if algorithm in _FP8:
            return MXFP8 if algorithm == "MXFP8" else fp8_recipe(*_FP8[algorithm])
        return NVFP4 if algorithm in _NVFP4 else MXFP4

    def _algorithm(self, module: str) -> str | None:
        return setting_of(module, self._by_module) or self._default


def _check(algorithm: str, where: str) -> str:
    if algorithm.upper() not in (known := (*_FP8, *_NVFP4, *_MXFP4)):
        raise unsupported(where, "quant_algo", algorithm, known)
    return algorithm.upper()
