"""A LoRA adapter in memory."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor


class LowRankWeight(NamedTuple):
    """The whole of a projection's weight gains expand @ shrink. Both are float32, and `expand` includes the scale."""

    shrink: Tensor  # [rank, inputs]
    expand: Tensor  # [outputs, rank]


Adapter = Mapping[str, LowRankWeight]  # By module, named like "model.layers.0.self_attn.q_proj".
