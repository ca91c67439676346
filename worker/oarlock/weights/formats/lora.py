"""A LoRA adapter in memory."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor


class LoraWeight(NamedTuple):
    """The whole of a projection's weight gains lora_b @ lora_a. Both are float32, and `lora_b` includes the scale."""

    lora_a: Tensor  # [rank, inputs]
    lora_b: Tensor  # [outputs, rank]


Adapter = Mapping[str, LoraWeight]  # By module, named like "model.layers.0.self_attn.q_proj".
