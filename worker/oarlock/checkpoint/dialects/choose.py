"""Finds which dialects a checkpoint declares."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from oarlock.checkpoint.dialects.awq import Awq
from oarlock.checkpoint.dialects.bitsandbytes import BitsAndBytes
from oarlock.checkpoint.dialects.compressed_tensors import CompressedTensors
from oarlock.checkpoint.dialects.dense import Dense
from oarlock.checkpoint.dialects.dialect import Dialect
from oarlock.checkpoint.dialects.fp8 import SCALE_NAMES, Fp8
from oarlock.checkpoint.dialects.gptq import Gptq
from oarlock.checkpoint.dialects.mlx import Mlx
from oarlock.checkpoint.dialects.modelopt import ModelOpt
from oarlock.checkpoint.fields import parse, unsupported
from oarlock.core.files import read_json

_DIALECTS: dict[str, Callable[[dict[str, Any], str], Dialect]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "bitsandbytes": BitsAndBytes,
    "mlx": Mlx,
    "modelopt": ModelOpt,
}
# Where tools describe their quantization, and the method that each place implies when it names none.
_CONFIG_KEYS = {"quantization": "mlx", "quantization_config": None, "compression_config": "compressed-tensors"}
_SIDE_FILES = {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}


def choose_dialects(folder: Path) -> list[Dialect]:
    """In the order to try them on a module. Any checkpoint may leave some modules dense."""
    path = folder / "config.json"
    config = read_json(path)
    text_config = parse(config.get("text_config") or {}, dict[str, Any], f"{path}: text_config")
    for key, implied in _CONFIG_KEYS.items():
        if values := config.get(key) or text_config.get(key):
            where = f"{path}: {key}"
            return [*_quantized(parse(values, dict[str, Any], where), implied, where), Dense()]
    for name, implied in _SIDE_FILES.items():
        if (folder / name).exists():
            return [*_quantized(read_json(folder / name), implied, str(folder / name)), Dense()]
    return [Dense()]


def _quantized(values: dict[str, Any], implied: str | None, where: str) -> list[Dialect]:
    method = str(values.get("quant_method", "modelopt" if "quant_algo" in values else implied)).lower()
    if method == "fp8":
        return [Fp8(values, f"{where} (fp8)", marker) for marker in SCALE_NAMES]
    if method not in _DIALECTS:
        raise unsupported(where, "quant_method", method, [*_DIALECTS, "fp8"])
    return [_DIALECTS[method](values, f"{where} ({method})")]
