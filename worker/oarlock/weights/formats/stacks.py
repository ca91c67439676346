"""Joins the weights of many experts into one, along its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.formats.quantized import QuantizedWeight
from oarlock.weights.formats.weight import Weight, concat_rows, same_format


class Biased(NamedTuple):
    weight: Weight
    bias: Tensor | None = None


class ExpertRun(NamedTuple):
    """One expert, or several of one format and act-order, one after another in each weight's rows."""

    gate: Biased
    up: Biased
    down: Biased


class Stack(NamedTuple):
    weight: Weight  # Its columns are in stored order.
    bias: Tensor | None
    orders: Tensor | None  # int32 [experts, columns]: each one's act-order.


def can_stack(weights: Sequence[Weight]) -> bool:
    return same_format([_in_stored_order(weight) for weight in weights])


def stack(parts: Sequence[Biased], rows: int, dtype: torch.dtype, packed: bool = True) -> Stack:
    """An expert has so many `rows`. Weights whose formats differ are widened to `dtype`."""
    weights, biases = [part.weight for part in parts], [part.bias for part in parts if part.bias is not None]
    bias, plain = torch.cat(biases) if biases else None, [_in_stored_order(weight) for weight in weights]
    if not packed or not same_format(plain):
        return Stack(DenseWeight(torch.cat([weight.dequantize(dtype) for weight in weights])), bias, None)
    joined, orders = concat_rows(plain), [order_of(weight) for weight in weights]
    if (some := next((order for order in orders if order is not None), None)) is None:
        return Stack(joined, bias, None)
    natural = torch.arange(len(some), dtype=some.dtype, device=some.device)
    by_expert = [
        (natural if order is None else order).expand(weight.shape[0] // rows, -1)
        for weight, order in zip(weights, orders, strict=True)
    ]
    return Stack(joined, bias, torch.cat(by_expert))


def order_of(weight: Weight) -> Tensor | None:
    return weight.order if isinstance(weight, QuantizedWeight) else None


def same_order(first: Weight, second: Weight) -> bool:
    ours, theirs = order_of(first), order_of(second)
    if ours is None or theirs is None:
        return ours is theirs
    return ours.is_meta or torch.equal(ours, theirs)


def _in_stored_order(weight: Weight) -> Weight:
    """Experts take 16-bit inputs, so their scales for FP8 ones are dropped."""
    if isinstance(weight, DenseWeight):
        return weight
    return replace(weight, columns=weight.stored_columns - weight.column_offset, order=None, activations=None)
