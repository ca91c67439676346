"""compressed-tensors' configuration: its schemes, and the modules that each one targets."""

from typing import Any, Literal

from msgspec import Struct

from oarlock.core.errors import CheckpointError
from oarlock.core.settings import Count
from oarlock.models.fields import compile_pattern, parse, refuse_features, unsupported
from oarlock.models.names import is_embedding, spellings
from oarlock.weights.dialects.floats import ROW, Block, Scaling
from oarlock.weights.dialects.integers import check_scheme

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "naive-quantized",
    "float-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_UNSUPPORTED = {"transform_config": "a transform", "output_activations": "output quantization"}


class Rounding(Struct):
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None
    dynamic: bool | str | None = False
    actorder: bool | str | None = None

    @property
    def block(self) -> Block:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        return ROW if self.strategy in ("tensor", "channel") or self.group_size is None else (1, self.group_size)

    @property
    def reorders(self) -> bool:
        """The other kinds of act-order leave the groups in plain order."""
        return self.actorder in (True, "group", "dynamic")

    @property
    def fp8_scaling(self) -> Scaling | None:
        """Of activations. None for the kinds that we leave in 16 bits."""
        if (self.type, self.num_bits) != ("float", 8):
            return None
        if self.strategy in ("tensor", "token", None) and self.group_size is None:
            return "token" if self.dynamic else "static"
        return "group" if self.dynamic and self.group_size == 128 else None


class Scheme(Struct):
    weights: Rounding
    targets: list[str] = []
    input_activations: Rounding | None = None
    format: str | None = None

    @property
    def fp8_scaling(self) -> Scaling | None:
        return None if self.input_activations is None else self.input_activations.fp8_scaling


class _Sparsity(Struct):
    format: str = "dense"  # Zeros that are stored like any other value.


class _Config(Struct):
    format: str = "dense"
    config_groups: dict[str, dict[str, Any]] | None = None
    sparsity_config: _Sparsity | None = None


class Schemes:
    def __init__(self, values: dict[str, Any], where: str) -> None:
        refuse_features(values, _UNSUPPORTED, where)
        config = parse(values, _Config, where)
        if config.sparsity_config and config.sparsity_config.format != "dense":
            raise unsupported(where, "sparsity_config format", config.sparsity_config.format, ["dense"])
        groups = (config.config_groups or {}).items()
        self._all = [_check(group, config.format, f"{where}: {key}") for key, group in groups if group.get("weights")]
        self._by_target = {target: scheme for scheme in self._all for target in scheme.targets}
        self._patterns = {
            target: compile_pattern(target.removeprefix("re:"), where)
            for target in sorted(self._by_target)
            if target.startswith("re:")
        }

    def find(self, module: str) -> Scheme | None:
        """A module's own name comes before a pattern, and a pattern before its class."""
        names, kind = spellings(module), "Embedding" if is_embedding(module) else "Linear"
        patterns = (target for target, pattern in self._patterns.items() if any(map(pattern.match, names)))
        return next((self._by_target[name] for name in (*names, *patterns, kind) if name in self._by_target), None)

    @property
    def only(self) -> Scheme | None:
        """With one scheme, a quantized module can have no other, whichever class its target names."""
        return self._all[0] if len(self._all) == 1 else None


def _check(group: dict[str, Any], default_format: str, where: str) -> Scheme:
    refuse_features(group, _UNSUPPORTED, where)
    scheme = parse(group, Scheme, where)
    weights = scheme.weights
    if (layout := scheme.format or default_format) not in _FORMATS:
        raise unsupported(where, "format", layout, _FORMATS)
    if weights.strategy not in (*_STRATEGIES, None):
        raise unsupported(where, "strategy", weights.strategy, _STRATEGIES)
    if weights.type == "float" and not weights.symmetric:
        raise CheckpointError(f"{where}: float weights that are not symmetric are not supported")
    check_scheme(weights.num_bits, weights.block[1], where)
    return scheme
