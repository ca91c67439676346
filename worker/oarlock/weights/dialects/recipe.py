"""A quantized format, described without any tensor."""

from dataclasses import dataclass

import torch

from oarlock.weights.formats.codes import E2M1, NF4
from oarlock.weights.formats.quantized import Code, Fp8Activations


@dataclass(frozen=True, slots=True)
class Recipe:
    code: Code
    group: int
    scale_type: torch.dtype | None = None  # By default the model's.
    table: tuple[float, ...] | None = None
    zeros: bool = False
    offsets: bool = False
    act_order: bool = False
    activations: Fp8Activations | None = None


MXFP4 = Recipe(Code.TABLE4, 32, torch.uint8, E2M1)
MXFP8 = Recipe(Code.E4M3, 32, torch.uint8)
NVFP4 = Recipe(Code.TABLE4, 16, torch.float8_e4m3fn, E2M1)
NORMAL_FLOAT4 = Recipe(Code.TABLE4, 64, torch.float32, NF4)
