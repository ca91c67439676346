"""Turns a configuration's RoPE keys into frequencies."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from oarlock.core.errors import CheckpointError
from oarlock.core.settings import Count
from oarlock.models.fields import Positive, parse, refuse_features, unsupported

# Models learn with frequencies rounded to float32, and a long context multiplies any difference.
Frequencies = NDArray[np.float32]

_UNSUPPORTED = {
    "llama_4_scaling_beta": "scaling queries by position",
    "short_mscale": "a magnitude for each length",
    "long_mscale": "a magnitude for each length",
}


@dataclass(frozen=True, slots=True)
class RopeSpec:
    """Element i of a head pairs with i + pairing_dim / 2; the first len(frequencies) pairs turn."""

    pairing_dim: int
    frequencies: tuple[float, ...]  # Radians a position, after any scaling.
    magnitude: float = 1.0  # Multiplies cosine and sine.
    long_frequencies: tuple[float, ...] | None = None  # For a whole sequence, once it passes ModelSpec.long_rope_after.


class RopeKeys(Struct, kw_only=True):
    max_position_embeddings: Count
    original_max_position_embeddings: Count
    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1, le=1e38)] = 10000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    mscale: Annotated[float, Meta(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Meta(ge=0)] | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def switches(self) -> bool:
        """Whether a sequence can grow long enough to get other frequencies."""
        return self.rope_type == "longrope" and self.max_position_embeddings > self.original_max_position_embeddings


def parse_rope(keys: dict[str, Any], max_context: int, may_be_partial: bool, where: str) -> RopeKeys:
    if any(isinstance(value, dict) for value in keys.values()):
        raise CheckpointError(f"{where}: RoPE parameters that differ by layer are not supported in this family")
    refuse_features(keys, _UNSUPPORTED, where)
    kind = keys.get("rope_type") or keys.get("type", "default")  # The second is the older name.
    # Multimodal RoPE deals the frequencies out to three axes, and a text token has one position on all of them.
    kind = "default" if kind == "mrope" else kind
    fixed = {"rope_type": kind, "max_position_embeddings": max_context}
    rope = parse({"original_max_position_embeddings": max_context} | keys | fixed, RopeKeys, where)
    if kind not in _SCALINGS:
        raise unsupported(where, "rope_type", kind, _SCALINGS)
    if kind == "default" and rope.factor not in (None, 1):
        raise CheckpointError(f"{where}: RoPE has a factor, but no rope_type that uses one")
    if rope.partial_rotary_factor not in (None, 1) and not may_be_partial and kind != "proportional":
        raise CheckpointError(f"{where}: in this family, partial_rotary_factor needs rope_type proportional")
    return rope


def rope_spec(rope: RopeKeys, head_dim: int, where: str) -> RopeSpec:
    turning = int(head_dim * (rope.partial_rotary_factor or 1))
    pairing_dim = head_dim if rope.rope_type == "proportional" else turning
    if turning < 2 or pairing_dim % 2:
        raise CheckpointError(f"{where}: partial_rotary_factor turns {turning} elements, which do not pair up")
    exponents = 2 * np.arange(turning // 2, dtype=np.float32) / np.float32(pairing_dim)
    unscaled: Frequencies = np.divide(1, rope.rope_theta ** exponents.astype(np.float64), dtype=np.float32)
    try:
        frequencies, magnitude = _SCALINGS[rope.rope_type](rope, unscaled)
        long_frequencies = tuple(_divide_each(rope, "long_factor", unscaled).tolist()) if rope.switches else None
    except ValueError as error:
        raise CheckpointError(f"{where}: rope_type {rope.rope_type} needs {error}") from error
    return RopeSpec(pairing_dim, tuple(frequencies.tolist()), magnitude, long_frequencies)


def _required(rope: RopeKeys, key: str) -> float:
    if (value := getattr(rope, key)) is None:
        raise ValueError(key)
    return float(value)


def _slow_down(frequencies: Frequencies, factor: float, kept: NDArray[Any]) -> Frequencies:
    """Blends each frequency with its slowed self; `kept` is the share of the original, cut to between 0 and 1."""
    kept = kept.clip(0, 1)
    blended: Frequencies = (1 - kept) * frequencies / factor + kept * frequencies
    return blended


def _linear(rope: RopeKeys, frequencies: Frequencies) -> tuple[Frequencies, float]:
    return frequencies / np.float32(_required(rope, "factor")), 1.0


def _llama3(rope: RopeKeys, frequencies: Frequencies) -> tuple[Frequencies, float]:
    low, high = _required(rope, "low_freq_factor"), _required(rope, "high_freq_factor")
    if high < low:
        raise ValueError("a high_freq_factor of at least low_freq_factor")
    turns = rope.original_max_position_embeddings / (math.tau / frequencies)
    kept = (turns - low) / (high - low) if high > low else (turns > low).astype(np.float32)
    return _slow_down(frequencies, _required(rope, "factor"), kept), 1.0


def _yarn(rope: RopeKeys, frequencies: Frequencies) -> tuple[Frequencies, float]:
    factor, pairs = rope.stretch, len(frequencies)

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


def _divide_each(rope: RopeKeys, key: str, frequencies: Frequencies) -> Frequencies:
    if len(factors := getattr(rope, key) or []) != len(frequencies):
        raise ValueError(f"a {key} of {len(frequencies)} numbers")
    return (frequencies / np.array(factors, np.float32)).astype(np.float32)


def _longrope(rope: RopeKeys, frequencies: Frequencies) -> tuple[Frequencies, float]:
    if rope.original_max_position_embeddings < 2:
        raise ValueError("an original_max_position_embeddings of at least 2")
    magnitude = math.sqrt(1 + math.log(max(rope.stretch, 1), rope.original_max_position_embeddings))
    return _divide_each(rope, "short_factor", frequencies), rope.attention_factor or magnitude


_SCALINGS: dict[str, Callable[[RopeKeys, Frequencies], tuple[Frequencies, float]]] = {
    "default": lambda _, frequencies: (frequencies, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "dynamic": lambda _, frequencies: (frequencies, 1.0),  # It acts only past max_position_embeddings.
    "proportional": lambda rope, frequencies: (frequencies / np.float32(rope.factor or 1), 1.0),
}
