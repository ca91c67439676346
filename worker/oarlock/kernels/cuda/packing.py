"""Writes weights in the layouts that csrc/decoders.cuh reads."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.formats.dense import DenseWeight
from oarlock.formats.packed_int import PackedIntWeight
from oarlock.formats.weight import Weight
from oarlock.kernels.backend import Matrix

TILE_ROWS = 16
DENSE_SPAN = 64
PACKED_SPAN = 128


@dataclass(frozen=True, slots=True)
class Int4Packing:
    """Of a matrix whose data is bytes, [tiles, spans, span bytes]."""

    group: int
    zeros: bool


def decoder_defines(matrix: Matrix) -> dict[str, int | str]:
    if isinstance(matrix.packing, Int4Packing):
        return {"BITS": 4, "GROUP": matrix.packing.group, "ZEROS": int(matrix.packing.zeros)}
    return {"BITS": 16}


def span_count(matrix: Matrix) -> int:
    return matrix.data.shape[1] // (1 if matrix.packing else DENSE_SPAN)


def pack(weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Matrix:
    rows, columns = weight.shape
    bias = None if bias is None else bias.float()
    if isinstance(weight, DenseWeight):
        values = _padded(weight.values.to(dtype), round_up(columns, DENSE_SPAN))
        return Matrix(values.contiguous(), rows, bias)
    packing = Int4Packing(math.gcd(weight.group, PACKED_SPAN), weight.zeros is not None)
    return Matrix(_pack_int4(weight, packing, dtype), rows, bias, packing, weight.lead % PACKED_SPAN)


def _padded(tensor: Tensor, columns: int) -> Tensor:
    """With zeros, to whole tiles and `columns`."""
    missing = (0, columns - tensor.shape[1], 0, -len(tensor) % TILE_ROWS)
    return pad(tensor, missing) if any(missing) else tensor


def _pack_int4(weight: PackedIntWeight, packing: Int4Packing, dtype: torch.dtype) -> Tensor:
    first_span, end_span = weight.lead // PACKED_SPAN, ceil_div(weight.lead + weight.columns, PACKED_SPAN)
    spans, groups = end_span - first_span, PACKED_SPAN // packing.group

    # [tile, half, g, span, chunk, t, step, byte], where a byte is two columns of one row.
    codes = _padded(weight.codes[:, first_span * 16 :], spans * 16).contiguous().view(torch.uint8)
    upper, lower = codes.view(-1, 2, 8, spans, 4, 4, 2, 2).unbind(1)
    words = torch.cat((upper & 0x0F | lower << 4, upper >> 4 | lower & 0xF0), dim=-1)
    parts = [words.permute(0, 2, 3, 1, 4, 5, 6).flatten(2)]

    def by_span(values: Tensor, factors: tuple[float, float]) -> Tensor:
        values = values.float().repeat_interleave(weight.group // packing.group, dim=1)
        values = _padded(values[:, first_span * groups : end_span * groups], spans * groups)
        pairs = values.view(-1, 2, 8, spans, groups).permute(0, 3, 4, 2, 1) * values.new_tensor(factors)
        return pairs.to(dtype).flatten(2).contiguous().view(torch.uint8)

    one_fma = dtype == torch.bfloat16 and weight.zeros is None
    parts.append(by_span(weight.scales, (2.0**100, 2.0**96) if one_fma else (512, 512)))
    if weight.zeros is not None:
        parts.append(by_span(weight.zeros, (-1 / 512, -1 / 512)))
    return torch.cat(parts, dim=-1)
