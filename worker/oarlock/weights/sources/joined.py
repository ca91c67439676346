"""Reads many modules of one shape as a single tall one, so that a dialect's work is done once and not for each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from oarlock.core.errors import CheckpointError
from oarlock.models.tensors import LinearSpec
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.formats.stacks import order_of
from oarlock.weights.formats.weight import Weight
from oarlock.weights.sources.tensors import Tensors

_SAME_FOR_ALL = ("g_idx", "weight_g_idx", "weight_shape")  # With no act-order, these only repeat the shape.
_OF_INPUTS = ("input_", "act")  # Scales that experts do not use.
_OWN_COPY_BYTES = 1 << 16  # Smaller pieces are joined first, and go to the device together.


def read_joined(
    tensors: Tensors,
    modules: Sequence[tuple[str, list[str]]],
    linear: LinearSpec,
    read: Callable[[Tensors, Part], Weight],
    last: Weight,
) -> Weight | None:
    """`modules` are names, each with those of its tensors. `last` is the rank's part of the last, read on its own.

    Each tensor is cut in proportion, which is right where no group or block is cut or short. The result is None where
    it is not, or where the modules differ or have a fault, which reading each of them will then name.
    """
    (module, _), (rows, columns) = modules[-1], linear.part
    headers = [{name[len(each) + 1 :]: tensors.header(name) for name in own} for each, own in modules]
    if order_of(last) is not None or any(each != headers[0] for each in headers):
        return None
    joined, row_axis = {}, int("qweight" in headers[0])
    for leaf in headers[0]:
        name, pieces = f"{module}.{leaf}", [tensors.mapped(f"{each}.{leaf}") for each, _ in modules]
        if leaf in _SAME_FOR_ALL:
            if not (torch.stack(pieces) == pieces[-1]).all():
                return None
        elif (
            tall := pieces[-1] if leaf.startswith(_OF_INPUTS) else _join(pieces, linear, row_axis, tensors.device)
        ) is None:
            return None
        else:
            joined[name] = name, tall
    shape, others = (len(modules) * len(rows), len(columns)), tensors.derived(joined)
    try:
        weight = read(others, Part(module, shape, range(shape[0]), range(shape[1])))
    except CheckpointError:
        return None
    tail = weight.map_rows(lambda tall: tall[-len(rows) :])
    if others.unread or not torch.equal(tail.dequantize(torch.float32), last.dequantize(torch.float32)):
        return None
    tensors.skip(*(name for _, own in modules for name in own))
    return weight


def _join(pieces: list[Tensor], linear: LinearSpec, row_axis: int, device: torch.device) -> Tensor | None:
    rows, columns = linear.part
    if pieces[0].numel() == 1:  # A scale for the whole tensor becomes one for each row.
        return torch.stack(pieces).view(-1, 1, 1).expand(-1, len(rows), 1).flatten(0, 1)
    if pieces[0].ndim != 2:
        return None
    by_rows = _in_proportion(rows, linear.outputs, pieces[0].shape[row_axis])
    size = pieces[0].shape[1 - row_axis]
    by_columns = (
        slice(None) if size == 1 or len(columns) == linear.inputs else _in_proportion(columns, linear.inputs, size)
    )
    if by_rows is None or by_columns is None:
        return None
    if (len(rows), len(columns)) != linear.shape:
        pieces = [piece[(by_columns, by_rows) if row_axis else (by_rows, by_columns)] for piece in pieces]
    if pieces[0].nbytes >= _OWN_COPY_BYTES:
        pieces = [piece.to(device) for piece in pieces]
    return torch.cat(pieces, dim=row_axis)


def _in_proportion(part: range, total: int, size: int) -> slice | None:
    if not size or total % size or part.start % (each := total // size) or part.stop % each:
        return None
    return slice(part.start // each, part.stop // each)
