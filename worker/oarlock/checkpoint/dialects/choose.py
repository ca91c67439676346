"""Finds which dialects a checkpoint declares."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from oarlock.checkpoint.dialects.awq import Awq
from oarlock.checkpoint.dialects.compressed_tensors import CompressedTensors
from oarlock.checkpoint.dialects.dense import Dense
from oarlock.checkpoint.dialects.dialect import Dialect
from oarlock.checkpoint.dialects.gptq import Gptq
from oarlock.checkpoint.fields import parse, unsupported
from oarlock.core.files import read_json

_DIALECTS: dict[str, Callable[[dict[str, Any], str], Dialect]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
}
# Where tools describe their quantization, and the method that each place implies when it names none.
_CONFIG_KEYS = {"quantization": "mlx", "quantization_config": None, "compression_config": "compressed-tensors"}
_SIDE_FILES = {"quantize_config.json": "gptq", "hf_quant_config.json": "modelopt"}


def choose_dialects(folder: Path) -> list[Dialect]:
    """In the order to try them on a module. Any checkpoint may leave some modules dense."""
    config = read_json(folder / "config.json")
    for key, implied in _CONFIG_KEYS.items():
        if config.get(key):
            where = f"{folder / 'config.json'}: {key}"
            return [_quantized(parse(config[key], dict[str, Any], where), implied, where), Dense()]
    for name, implied in _SIDE_FILES.items():
        if (folder / name).exists():
            return [_quantized(read_json(folder / name), implied, str(folder / name)), Dense()]
    return [Dense()]


def _quantized(values: dict[str, Any], implied: str | None, where: str) -> Dialect:
    method = str(values.get("quant_method", implied)).lower()
    if method not in _DIALECTS:
        raise unsupported(where, "quant_method", method, _DIALECTS)
    return _DIALECTS[method](values, f"{where} ({method})")
