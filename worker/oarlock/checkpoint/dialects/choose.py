"""The dialect of each quantization method."""

from collections.abc import Callable
from typing import Any

from oarlock.checkpoint.dialects.awq import Awq
from oarlock.checkpoint.dialects.bitsandbytes import BitsAndBytes
from oarlock.checkpoint.dialects.compressed_tensors import CompressedTensors
from oarlock.checkpoint.dialects.dialect import Dialect
from oarlock.checkpoint.dialects.fp8 import Fp8
from oarlock.checkpoint.dialects.gptq import Gptq
from oarlock.checkpoint.dialects.mlx import Mlx
from oarlock.checkpoint.dialects.modelopt import ModelOpt
from oarlock.checkpoint.quantization import Quantization

_DIALECTS: dict[str, Callable[[dict[str, Any], str], Dialect]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "bitsandbytes": BitsAndBytes,
    "mlx": Mlx,
}


def choose_dialect(quantization: Quantization) -> Dialect:
    return _DIALECTS[quantization.method](quantization.values, quantization.where)
