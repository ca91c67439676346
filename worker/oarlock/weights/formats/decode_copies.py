"""Rounds a 16-bit weight to a smaller copy, which is faster to decode from."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from oarlock.core.settings import DecodeCopy
from oarlock.weights.formats.codes import E4M3_MAX, pack, row_blocks, to_e4m3
from oarlock.weights.formats.corrected import CorrectedWeight
from oarlock.weights.formats.quantized import Code, QuantizedWeight
from oarlock.weights.formats.weight import concat_rows

_GROUP = 128
_DRAFT_GROUP = 64
DRAFT_BITS = 4 + 32 / _DRAFT_GROUP
FP8_COPY_BITS = 8 + 16 / _GROUP
_LEAST_SCALE = 2.0**-100  # For a group of zeros.


def make_copy(values: Tensor, kind: DecodeCopy) -> QuantizedWeight | CorrectedWeight:
    blocks = row_blocks(values)
    if kind == "fp8+int4":
        bases, corrections = zip(*(_corrected_fp8(block.float()) for block in blocks), strict=True)
        return CorrectedWeight(concat_rows(bases), concat_rows(corrections))
    return concat_rows([(_block_fp8 if kind == "fp8" else _int4)(block.float()) for block in blocks])


def make_draft(values: Tensor) -> QuantizedWeight:
    """A finer 4-bit copy, to draft tokens from."""
    return concat_rows([_affine_int4(block.float()) for block in row_blocks(values)])


def _affine_int4(values: Tensor) -> QuantizedWeight:
    """Levels span each group's range, and are then fitted to the values that chose them."""
    columns, groups = values.shape[1], _grouped(values, _DRAFT_GROUP)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    codes = ((groups - low) / ((high - low) / 15).clamp(min=_LEAST_SCALE)).round_()
    middle = codes.mean(-1, keepdim=True)
    centred = codes - middle
    scales = (centred * groups).mean(-1, keepdim=True) / centred.square().mean(-1, keepdim=True).clamp(min=_LEAST_SCALE)
    scales = scales.bfloat16()
    offsets = (groups.mean(-1, keepdim=True) - scales * middle).bfloat16()
    stored = pack(codes.to(torch.uint8).flatten(1)[:, :columns], 4)
    return QuantizedWeight(Code.UINT4, stored, columns, scales[..., 0], _DRAFT_GROUP, offsets=offsets[..., 0])


def _block_fp8(values: Tensor) -> QuantizedWeight:
    columns, groups = values.shape[1], _grouped(values)
    scales = _fp8_scales(groups).bfloat16()
    codes = to_e4m3(groups / scales).view(torch.uint8).flatten(1)[:, :columns]
    return QuantizedWeight(Code.E4M3, codes, columns, scales[..., 0], _GROUP)


def _corrected_fp8(values: Tensor) -> tuple[QuantizedWeight, QuantizedWeight]:
    scales = _fp8_scales(values)
    scaled = values / scales
    rounded = to_e4m3(scaled)
    base = QuantizedWeight(Code.E4M3, rounded.view(torch.uint8), values.shape[1], row_scales=scales[:, 0])
    return base, replace(_int4(scaled - rounded.float()), row_scales=base.row_scales)


def _int4(values: Tensor) -> QuantizedWeight:
    columns, groups = values.shape[1], _grouped(values)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peaks = torch.where(high > -low, high.clamp(min=_LEAST_SCALE), low.clamp(max=-_LEAST_SCALE))
    # The largest value gets the code -8. Clipping it would lower the weight's error, yet raise the model's.
    scales = (peaks / -8).bfloat16()
    codes = (groups / scales).round_().clamp_(-8, 7).add_(8).to(torch.uint8).flatten(1)[:, :columns]
    return QuantizedWeight(Code.UINT4, pack(codes, 4), columns, scales[..., 0], _GROUP)


def _grouped(values: Tensor, group: int = _GROUP) -> Tensor:
    return pad(values, (0, -values.shape[1] % group)).reshape(len(values), -1, group)


def _fp8_scales(values: Tensor) -> Tensor:
    return (values.abs().amax(-1, keepdim=True) / E4M3_MAX).clamp(min=_LEAST_SCALE)
