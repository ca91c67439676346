"""Turns a configuration's RoPE keys into frequencies."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from oarlock.checkpoint.fields import Positive, parse, unsupported
from oarlock.core.errors import CheckpointError
from oarlock.core.settings import Count
from oarlock.core.spec import RopeSpec

# Models learn with frequencies rounded to float32, and a long context multiplies any difference.
Frequencies = NDArray[np.float32]


class _Rope(Struct, kw_only=True):
    original_max_position_embeddings: Count
    rope_theta: Annotated[float, Meta(gt=1, le=1e38)] = 10000.0
    rope_type: str | None = None
    type: str = "default"  # The older name of rope_type.
    partial_rotary_factor: float | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    mscale: Annotated[float, Meta(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Meta(ge=0)] | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True


def read_rope(config: dict[str, Any], head_dim: int, max_context: int, where: str) -> RopeSpec:
    """Where the old and the new keys disagree, the one that transformers reads wins."""

    def top_level(*keys: str) -> dict[str, Any]:
        return {key: config[key] for key in keys if config.get(key) is not None}

    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    nested = parse(config.get(key) or {}, dict[str, Any], f"{where}: {key}")
    if any(isinstance(value, dict) for value in nested.values()):
        raise CheckpointError(f"{where}: {key} that differ by layer are not supported")
    values = {"original_max_position_embeddings": max_context} | top_level("rope_theta", "partial_rotary_factor")
    rope = parse(values | nested | top_level("original_max_position_embeddings"), _Rope, where)

    kind = rope.rope_type or rope.type
    if kind not in _SCALINGS:
        raise unsupported(where, "rope_type", kind, _SCALINGS)
    if kind == "default" and rope.factor not in (None, 1):
        raise CheckpointError(f"{where}: {key} has a factor, but no rope_type that uses one")
    if rope.partial_rotary_factor not in (None, 1):
        raise unsupported(where, "partial_rotary_factor", rope.partial_rotary_factor, [1])
    if kind == "yarn" and rope.factor is None:
        rope.factor = max_context / rope.original_max_position_embeddings

    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    unscaled = 1 / (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    try:
        frequencies, magnitude = _SCALINGS[kind](rope, unscaled)
    except ValueError as error:
        raise CheckpointError(f"{where}: rope_type {kind} needs {error}") from error
    return RopeSpec(head_dim, tuple(frequencies.tolist()), magnitude)


def _required(rope: _Rope, key: str) -> float:
    if (value := getattr(rope, key)) is None:
        raise ValueError(key)
    return float(value)


def _slow_down(frequencies: Frequencies, factor: float, kept: NDArray[Any]) -> Frequencies:
    """Blends each frequency with its slowed self; `kept` is the share of the original, cut to between 0 and 1."""
    kept = kept.clip(0, 1)
    blended: Frequencies = (1 - kept) * frequencies / factor + kept * frequencies
    return blended


def _linear(rope: _Rope, frequencies: Frequencies) -> tuple[Frequencies, float]:
    return frequencies / np.float32(_required(rope, "factor")), 1.0


def _llama3(rope: _Rope, frequencies: Frequencies) -> tuple[Frequencies, float]:
    low, high = _required(rope, "low_freq_factor"), _required(rope, "high_freq_factor")
    if high < low:
        raise ValueError("a high_freq_factor of at least low_freq_factor")
    turns = rope.original_max_position_embeddings / (math.tau / frequencies)
    kept = (turns - low) / (high - low) if high > low else (turns > low).astype(np.float32)
    return _slow_down(frequencies, _required(rope, "factor"), kept), 1.0


def _yarn(rope: _Rope, frequencies: Frequencies) -> tuple[Frequencies, float]:
    factor, pairs = _required(rope, "factor"), len(frequencies)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(rope.original_max_position_embeddings / (turns * math.tau), rope.rope_theta)

    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(factor, 1))

    first, last = pair_that_makes(rope.beta_fast or 32), pair_that_makes(rope.beta_slow or 1)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001)
    magnitude = growth(rope.mscale) / growth(rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else growth(1)
    return _slow_down(frequencies, factor, kept), rope.attention_factor or magnitude


_SCALINGS: dict[str, Callable[[_Rope, Frequencies], tuple[Frequencies, float]]] = {
    "default": lambda _, frequencies: (frequencies, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
