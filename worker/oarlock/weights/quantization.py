"""Finds how a checkpoint says that it is quantized, without torch."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from oarlock.core.errors import CheckpointError
from oarlock.core.files import read_json
from oarlock.models.fields import compile_pattern, parse, unsupported
from oarlock.models.names import is_embedding, spellings
from oarlock.models.spec import HEAD

_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "modelopt", "bitsandbytes", "mlx", "mxfp4")
# Where tools describe their quantization, and the method that each place implies when it names none.
_CONFIG_KEYS = {"quantization": "mlx", "quantization_config": None, "compression_config": "compressed-tensors"}
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_EXCLUSIONS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert", "llm_int8_skip_modules")


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str
    values: dict[str, Any]
    where: str

    def covers(self, module: str) -> bool:
        """What the configuration alone suggests. Where there are tensors, they decide."""
        if is_embedding(module) and self.method != "mlx":
            return False
        if module == HEAD and self.method not in ("mlx", "compressed-tensors"):
            return self.values.get("lm_head") is True
        return not any(self._names(entry, name) for entry in self._exclusions() for name in spellings(module))

    def _exclusions(self) -> list[str]:
        listed = (parse(self.values.get(key) or [], list[str], f"{self.where}: {key}") for key in _EXCLUSIONS)
        return [
            *(entry for entries in listed for entry in entries),
            *(f"re:{key[2:]}" for key in self.values.get("dynamic") or {} if key.startswith("-:")),
            *(f"re:{re.escape(key)}$" for key, value in self.values.items() if value is False and self.method == "mlx"),
        ]

    def _names(self, entry: str, module: str) -> bool:
        if entry.startswith("re:"):
            return compile_pattern(entry.removeprefix("re:"), self.where).match(module) is not None
        return f".{entry.strip('.')}." in f".{module}." or fnmatchcase(f"{module}.", f"{entry}.*")


def read_quantization(folder: Path) -> Quantization | None:
    """config.json comes first. A side file of the same method fills in what that leaves out."""
    first = _from_config(folder / "config.json")
    for name, implied in SIDE_FILES.items():
        if (path := folder / name).exists() and (first is None or first.method == implied):
            values = _flattened(read_json(path), str(path))
            if first is None:
                return _describe(values, implied, str(path))
            return Quantization(implied, values | first.values, f"{first.where} with {name}")
    return first


def _from_config(path: Path) -> Quantization | None:
    config = read_json(path)
    text_config = parse(config.get("text_config") or {}, dict[str, Any], f"{path}: text_config")
    for key, implied in _CONFIG_KEYS.items():
        if values := config.get(key) or text_config.get(key):
            return _describe(_flattened(values, f"{path}: {key}"), implied, f"{path}: {key}")
    return None


def _flattened(values: object, where: str) -> dict[str, Any]:
    """ModelOpt nests its settings."""
    outer = parse(values, dict[str, Any], where)
    return outer | parse(outer.get("quantization") or {}, dict[str, Any], f"{where}: quantization")


def _describe(values: dict[str, Any], implied: str | None, where: str) -> Quantization:
    if (named := values.get("quant_method", "modelopt" if "quant_algo" in values else implied)) is None:
        raise CheckpointError(f"{where} has no quant_method")
    if (method := str(named).lower()) not in _METHODS:
        raise unsupported(where, "quant_method", named, _METHODS)
    return Quantization(method, values, f"{where} ({method})")
