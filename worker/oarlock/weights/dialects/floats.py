"""FP8 and FP4 weights, which every tool but MLX lays out alike under its own names."""

from typing import Literal

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.grid import PER_CHANNEL, Grid
from oarlock.weights.dialects.recipe import Recipe
from oarlock.weights.dialects.scales import E8M0, read_scales
from oarlock.weights.formats.codes import E2M1
from oarlock.weights.formats.quantized import Code, Fp8Activations, QuantizedWeight
from oarlock.weights.sources.tensors import BYTES, FLOATS, Tensors

Scaling = Literal["token", "group", "static"]
Block = tuple[int, int]  # The rows and columns that share a scale.
ROW: Block = (1, PER_CHANNEL)  # Also stands for one scale for the whole tensor.
FP8_SCALES = ("weight_scale", "weight_scale_inv")  # Both multiply.
_INPUT_SCALES = ("input_scale", "activation_scale", "act_scale")


def skip_input_scales(tensors: Tensors, module: str) -> None:
    tensors.skip(*(f"{module}.{name}" for name in (*_INPUT_SCALES, "input_global_scale", "input_zero_point")))


def read_fp8(tensors: Tensors, part: Part, block: Block, scaling: Scaling | None) -> QuantizedWeight:
    """`scaling` is that of the activations, where they are declared to be FP8."""
    grid = Grid(part, tensors.device, block[1])
    whole = tensors.view(f"{part.module}.weight", ("F8_E4M3", "F8_E5M2"), part.shape)
    code = Code.E4M3 if whole.dtype == torch.float8_e4m3fn else Code.E5M2
    scales = read_scales(tensors, _first_stored(tensors, part.module, FP8_SCALES), FLOATS + E8M0, grid, block[0])
    return grid.weight(code, grid.take_codes(whole, 8), scales, activations=_activations(tensors, part.module, scaling))


def fp8_recipe(block: Block, scaling: Scaling | None, scale_type: torch.dtype | None = torch.float32) -> Recipe:
    return Recipe(Code.E4M3, block[1], scale_type, activations=None if scaling is None else Fp8Activations(scaling))


def read_fp4(tensors: Tensors, part: Part, name: str, group: int, global_scales: Tensor | None) -> QuantizedWeight:
    """NVFP4 if it has `global_scales`, which multiply, and else MXFP4. `name` is that of the codes."""
    grid, (rows, columns) = Grid(part, tensors.device, group), part.shape
    codes = grid.take_codes(tensors.view(f"{part.module}.{name}", BYTES, (rows, ceil_div(columns, 2))), 4)
    scales = read_scales(tensors, f"{part.module}.weight_scale", E8M0 if global_scales is None else ("F8_E4M3",), grid)
    return grid.weight(Code.TABLE4, codes, scales, row_scales=global_scales, table=E2M1)


def read_global_scales(tensors: Tensors, name: str, part: Part) -> Tensor:
    """One for each of the part's rows. A checkpoint has one for the module, and joined modules one for each row."""
    if part.shape[0] == 1 or tensors.shape(name) != (part.shape[0], 1):
        return torch.full((len(part.rows),), tensors.scale(name), dtype=torch.float32)
    scales = tensors.view(name, FLOATS)[part.rows.start : part.rows.stop, 0].float()
    if not ((scales > 0) & scales.isfinite()).all():
        raise tensors.error(name, "is not positive")
    return scales


def _activations(tensors: Tensors, module: str, scaling: Scaling | None) -> Fp8Activations | None:
    if scaling != "static":
        return None if scaling is None else Fp8Activations(scaling)
    return Fp8Activations(scaling, tensors.scale(_first_stored(tensors, module, _INPUT_SCALES)))


def _first_stored(tensors: Tensors, module: str, leaves: tuple[str, ...]) -> str:
    names = [f"{module}.{leaf}" for leaf in leaves]
    return next((name for name in names if name in tensors), names[0])
