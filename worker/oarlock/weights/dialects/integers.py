"""What the dialects of integer codes in 32-bit words share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.core.errors import CheckpointError
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.grid import Grid, check_group, covering, group_count, shuffled_groups
from oarlock.weights.dialects.recipe import Recipe
from oarlock.weights.formats.quantized import Code, QuantizedWeight
from oarlock.weights.sources.tensors import INTEGERS, Tensors

INTEGER_CODES = {4: Code.UINT4, 8: Code.UINT8}


def check_scheme(bits: int, group: int, where: str) -> None:
    if bits not in INTEGER_CODES:
        raise CheckpointError(f"{where}: {bits}-bit weights are not supported, only 4-bit and 8-bit")
    check_group(group, where)


def integer_recipe(bits: int, group: int, symmetric: bool, act_order: bool = False) -> Recipe:
    return Recipe(INTEGER_CODES[bits], group, zeros=not symmetric, act_order=act_order)


def word_count(codes: int, bits: int) -> int:
    return ceil_div(codes * bits, 32)


def row_words(part: Part, bits: int) -> range:
    """The words that hold the part's rows, where codes are packed along the outputs."""
    return covering(part.rows, 32 // bits)


def spread_rows(words: Tensor, bits: int, inverse_perm: Sequence[int] | None = None) -> Tensor:
    """int32 [n, m], packed along dimension 0, to a byte a code. A word's row i is in field `inverse_perm[i]`."""
    fields = [(words >> field * bits & 2**bits - 1).to(torch.uint8) for field in inverse_perm or range(32 // bits)]
    return torch.stack(fields, dim=1).flatten(0, 1)


def trim_rows(spread: Tensor, part: Part, bits: int) -> Tensor:
    """From the rows that `row_words` hold to the part's own."""
    return spread.narrow(0, part.rows.start % (32 // bits), len(part.rows))


def ordered_grid(tensors: Tensors, part: Part, group: int, index: str, required: bool = False) -> Grid:
    """`index` names the tensor that has each column's group, if the weight has one."""
    groups, group_of = group_count(part.shape[1], group), None
    if index in tensors or (required and groups > 1):
        group_of = tensors.view(index, INTEGERS, part.shape[1:])
        if tensors.is_blank(group_of):
            group_of = shuffled_groups(part.shape[1], group) if required else None
        elif not required and (group_of == -1).all():  # Saved without ever being filled in.
            group_of = None
        elif group_of.min() < 0 or group_of.max() >= groups:
            raise tensors.error(index, f"names a group outside 0 to {groups - 1}")
    return Grid(part, tensors.device, group, group_of)


def integer_weight(
    grid: Grid, bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, symmetric: bool
) -> QuantizedWeight:
    """Drops the zero points of a weight that is declared `symmetric`, unless they show that it is not."""
    if symmetric and zeros is not None and (zeros.is_meta or (zeros == 2 ** (bits - 1)).all()):
        zeros = None
    return grid.weight(INTEGER_CODES[bits], codes, scales, zeros=zeros)
