"""One rank's part of a linear module, and how several become one weight."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from oarlock.weights.formats.quantized import QuantizedWeight
from oarlock.weights.formats.stacks import order_of
from oarlock.weights.formats.weight import Weight, concat_rows, same_format


@dataclass(frozen=True, slots=True)
class Linear:
    """As read from the checkpoint, before any packing."""

    name: str
    rows: range
    columns: range
    weight: Weight
    bias: Tensor | None
    adaptable: bool
    exact: bool = False  # It gets no smaller copy to decode or draft from.

    @property
    def column_order(self) -> Tensor | None:
        return order_of(self.weight)


def take_rows(tensor: Tensor, order: Tensor) -> Tensor:
    """Where the order has -1, a row of zeros."""
    return torch.cat((tensor, tensor.new_zeros(1, *tensor.shape[1:]))).index_select(0, order % (len(tensor) + 1))


def reorder_rows(weight: Weight, bias: Tensor | None, order: Tensor) -> tuple[Weight, Tensor | None]:
    return weight.map_rows(partial(take_rows, order=order)), None if bias is None else take_rows(bias, order)


def can_fuse(parts: Sequence[Linear]) -> bool:
    return same_format([part.weight for part in parts])


def fuse(parts: Sequence[Linear], row_order: Tensor | None, sorted_input: bool) -> tuple[Weight, Tensor | None]:
    """The weight and the bias of parts that have one input and one format.

    `row_order` rearranges their rows. With `sorted_input`, the input comes in an act-order weight's stored order.
    """
    weight = concat_rows([part.weight for part in parts]) if len(parts) > 1 else parts[0].weight
    biases = [part.bias for part in parts if part.bias is not None]
    bias = torch.cat(biases) if biases else None
    if row_order is not None:
        weight, bias = reorder_rows(weight, bias, row_order)
    if sorted_input and isinstance(weight, QuantizedWeight):
        weight = replace(weight, columns=weight.stored_columns - weight.column_offset, order=None)
    return weight, bias
