"""compressed-tensors' pack-quantized integers, whose codes and scales are laid out as ours are."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from oarlock.checkpoint.dialects.dialect import Part
from oarlock.checkpoint.dialects.int_grid import PER_CHANNEL, IntGrid, check_scheme, group_count
from oarlock.checkpoint.fields import parse, refuse_features, unsupported
from oarlock.checkpoint.tensors import FLOATS, INTEGERS, WORDS, Tensors
from oarlock.formats.packed_int import PackedIntWeight, unpack, word_count

_UNSUPPORTED = {
    "kv_cache_scheme": "KV cache quantization",
    "transform_config": "a transform",
    "sparsity_config": "sparsity",
    "input_activations": "activation quantization",
    "output_activations": "activation quantization",
}


class _Scheme(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None

    @property
    def group(self) -> int:
        return PER_CHANNEL if self.strategy == "channel" or self.group_size is None else self.group_size


class _Config(Struct):
    format: str
    config_groups: Annotated[dict[str, dict[str, Any]], Meta(min_length=1)]


class CompressedTensors:
    marker = "weight_packed"

    def __init__(self, values: dict[str, Any], where: str) -> None:
        refuse_features(values, _UNSUPPORTED, where)
        config = parse(values, _Config, where)
        self._schemes = [_scheme(group, config.format, where) for group in config.config_groups.values()]

    def read(self, tensors: Tensors, part: Part) -> PackedIntWeight:
        name, (rows, columns) = f"{part.module}.weight", part.shape
        if f"{name}_g_idx" in tensors:
            raise tensors.error(f"{name}_g_idx", "reorders the groups: act-order is not supported")
        if f"{name}_shape" in tensors and tensors.read(f"{name}_shape", INTEGERS, (2,)).tolist() != [rows, columns]:
            raise tensors.error(f"{name}_shape", f"does not hold the expected {[rows, columns]}")
        schemes = self._schemes_that_fit(tensors, f"{name}_scale", part)
        grid = IntGrid(part, schemes[0].group)
        codes = tensors.read(f"{name}_packed", WORDS, (rows, word_count(columns)), part.rows, grid.column_words)
        scales = tensors.read(f"{name}_scale", FLOATS, (rows, grid.all_groups), part.rows, grid.groups)
        zeros = None
        if f"{name}_zero_point" in tensors or not any(scheme.symmetric for scheme in schemes):
            shape = (word_count(rows), grid.all_groups)
            words = tensors.read(f"{name}_zero_point", WORDS, shape, grid.row_words, grid.groups)
            zeros = grid.trim_rows(unpack(words.T).T)
        return grid.weight(codes, scales, zeros, tensors.dtype)

    def _schemes_that_fit(self, tensors: Tensors, scales: str, part: Part) -> list[_Scheme]:
        """The number of a module's scales tells which of the declared group sizes it has."""
        shape, (rows, columns) = tensors.shape(scales), part.shape
        schemes = [scheme for scheme in self._schemes if shape == (rows, group_count(columns, scheme.group))]
        if not schemes or (shape[1] > 1 and len({scheme.group for scheme in schemes}) > 1):
            raise tensors.error(scales, f"has shape {list(shape)}, which does not fit exactly one declared group_size")
        return schemes


def _scheme(group: dict[str, Any], default_format: str, where: str) -> _Scheme:
    if (layout := group.get("format") or default_format) != "pack-quantized":
        raise unsupported(where, "format", layout, ["pack-quantized"])
    refuse_features(group, _UNSUPPORTED, where)
    scheme = parse(group.get("weights"), _Scheme, f"{where}: weights")
    if scheme.type != "int":
        raise unsupported(where, "type", scheme.type, ["int"])
    if scheme.strategy not in ("group", "channel", None):
        raise unsupported(where, "strategy", scheme.strategy, ["group", "channel"])
    check_scheme(scheme.num_bits, scheme.group, where)
    return scheme
