"""A weight in any format. Rows are outputs, columns are inputs, and rows are dimension 0 of each of its tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.formats.quantized import QuantizedWeight

Weight = DenseWeight | QuantizedWeight
W = TypeVar("W", bound=Weight)


def same_format(weights: Sequence[Weight]) -> bool:
    return len({(type(weight), weight.layout) for weight in weights}) == 1


def concat_rows(weights: Sequence[W]) -> W:
    if not same_format(weights):
        raise ValueError(f"cannot join weights of layouts {[weight.layout for weight in weights]}")
    first = weights[0]
    joined: dict[str, Any] = {name: torch.cat([weight.tensors[name] for weight in weights]) for name in first.tensors}
    return replace(first, **joined)
