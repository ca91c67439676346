"""Reads the values that a checkpoint keeps for a whole tensor, or for each of its rows, groups or blocks."""

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.weights.dialects.grid import Grid
from oarlock.weights.sources.tensors import Tensors

E8M0 = ("U8", "F8_E8M0")


def read_scales(tensors: Tensors, name: str, dtypes: tuple[str, ...], grid: Grid, block_rows: int = 1) -> Tensor:
    """[the part's rows, the grid's groups]. Tools differ in which dimensions of size 1 they save."""
    whole = tensors.view(name, dtypes)
    if whole.dtype == torch.float8_e8m0fnu:
        whole = whole.view(torch.uint8)
    if whole.numel() == grid.all_groups == 1:
        block_rows = grid.part.shape[0]
    shape = [ceil_div(grid.part.shape[0], block_rows), grid.all_groups]
    if list(whole.squeeze().shape) != [size for size in shape if size != 1]:
        raise tensors.error(name, f"has shape {list(whole.shape)}, expected {shape}")
    return grid.take_groups(whole.view(shape), block_rows)
