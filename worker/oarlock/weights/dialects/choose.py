"""The dialect of each quantization method."""

from collections.abc import Callable
from typing import Any

from oarlock.weights.dialects.awq import Awq
from oarlock.weights.dialects.bitsandbytes import BitsAndBytes
from oarlock.weights.dialects.compressed_tensors import CompressedTensors
from oarlock.weights.dialects.dialect import Dialect
from oarlock.weights.dialects.fp8 import Fp8
from oarlock.weights.dialects.gptq import Gptq
from oarlock.weights.dialects.mlx import Mlx
from oarlock.weights.dialects.modelopt import ModelOpt
from oarlock.weights.dialects.mxfp4 import Mxfp4
from oarlock.weights.quantization import Quantization

_DIALECTS: dict[str, Callable[[dict[str, Any], str], Dialect]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "bitsandbytes": BitsAndBytes,
    "mlx": Mlx,
    "mxfp4": Mxfp4,
}


def choose_dialect(quantization: Quantization) -> Dialect:
    return _DIALECTS[quantization.method](quantization.values, quantization.where)
