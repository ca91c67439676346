"""Writes weights in the layouts that csrc/matmul/decoders.cuh reads."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.kernels.cuda.runtime.constants import constant
from oarlock.kernels.cuda.runtime.gpu import Gpu
from oarlock.kernels.operands import VEC8, Decoding, Matrix
from oarlock.weights.formats.corrected import CorrectedWeight
from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.formats.quantized import Code, QuantizedWeight
from oarlock.weights.formats.weight import Weight

TILE_ROWS = constant("TILE_ROWS")
DENSE_BLOCK_K = constant("DENSE_BLOCK_K")
PACKED_BLOCK_K = constant("PACKED_BLOCK_K")
_BYTE_SCALES = {torch.uint8: "E8M0_SCALES", torch.float8_e4m3fn: "E4M3_SCALES"}
_ONE_FMA_SHORTFALL = 2.0 ** constant("ONE_FMA_SHORTFALL_LOG2")
_ONE_FMA_GAIN = 2.0 ** constant("BF16_SUBNORMAL_LOG2") / _ONE_FMA_SHORTFALL
_CODE_DIVISOR = 2.0 ** constant("CODE_DIVISOR_LOG2")


def k_block_count(matrix: Matrix) -> int:
    if matrix.tiled:
        return matrix.data.shape[1]
    return matrix.data.shape[1] // (PACKED_BLOCK_K if matrix.packed else DENSE_BLOCK_K)


def pack(weight: Weight | CorrectedWeight, bias: Tensor | None, dtype: torch.dtype, gpu: Gpu) -> Matrix:
    rows, columns = weight.shape
    if isinstance(weight, DenseWeight):
        matrix = Matrix(
            _padded(weight.values.to(dtype), round_up(columns, DENSE_BLOCK_K)), rows, round_up(columns, VEC8)
        )
    elif isinstance(weight, CorrectedWeight):
        correction = _Packer(weight.correction, dtype).matrix(normalize=False)
        decoding = correction.decoding._replace(code="CORRECTED")
        matrix = replace(_Packer(weight.base, dtype).matrix(), decoding=decoding, side=correction.data)
    else:
        matrix = _with_fp8_operands(_Packer(weight, dtype).matrix(), weight, dtype, gpu)
    return replace(matrix, bias=None if bias is None else pad(bias.float(), (0, -rows % TILE_ROWS)))


def _padded(tensor: Tensor, columns: int) -> Tensor:
    """With zeros, to whole tiles and `columns`."""
    missing = (0, columns - tensor.shape[1], 0, -len(tensor) % TILE_ROWS)
    return pad(tensor, missing) if any(missing) else tensor.contiguous()


class _Packer:
    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        self._weight, self._dtype = weight, dtype
        self._k_blocks = range(weight.column_offset // PACKED_BLOCK_K, ceil_div(weight.stored_columns, PACKED_BLOCK_K))
        self._group = PACKED_BLOCK_K if weight.scales is None else math.gcd(weight.group, PACKED_BLOCK_K)

    def matrix(self, normalize: bool = True) -> Matrix:
        weight, (rows, columns) = self._weight, self._weight.shape
        origin = "ZEROS" if weight.zeros is not None else "CENTERED" if weight.offsets is None else "OFFSETS"
        kind, groups, factors = self._group_data(normalize)
        row_scales = factors if weight.row_scales is None else factors * weight.row_scales
        data, side = self._in_k_blocks(weight.codes, PACKED_BLOCK_K * weight.code.bits // 8), None
        if weight.code.bits == 4:
            data = torch.cat([self._fragments(data), *groups], dim=-1)
        elif groups:
            side = torch.cat(groups, dim=-1)
        order = weight.order
        return Matrix(
            data,
            rows,
            round_up(columns, VEC8) if order is None else len(order),
            decoding=Decoding(weight.code.name, self._group, kind, origin),
            side=side,
            table=self._table(),
            row_scales=pad(row_scales, (0, -rows % TILE_ROWS)),
            column_offset=weight.column_offset % PACKED_BLOCK_K,
            order=order,
            inverse_perm=order.argsort().int() if order is not None and len(order) == columns else None,
        )

    def _in_k_blocks(self, tensor: Tensor, per_k_block: int) -> Tensor:
        return _padded(
            tensor[:, self._k_blocks.start * per_k_block : self._k_blocks.stop * per_k_block],
            len(self._k_blocks) * per_k_block,
        )

    def _fragments(self, codes: Tensor) -> Tensor:
        # [tile, half, g, k-block, chunk, t, step, byte], where a byte is two columns of one row.
        upper, lower = codes.view(-1, 2, 8, len(self._k_blocks), 4, 4, 2, 2).unbind(1)
        if self._weight.code is Code.UINT4:
            upper, lower = upper & 0x0F | lower << 4, upper >> 4 | lower & 0xF0
        return torch.cat((upper, lower), dim=-1).permute(0, 2, 3, 1, 4, 5, 6).flatten(2)

    def _table(self) -> Tensor | None:
        if (table := self._weight.table) is None:
            return None
        pairs = [(first, second) for second in table for first in table]
        return torch.tensor(pairs, dtype=self._dtype, device=self._weight.codes.device)

    def _group_data(self, normalize: bool) -> tuple[str, list[Tensor], Tensor]:
        """The kind of scales; their bytes, then the origins', as [tile, k-block, bytes]; and what each row lacks."""
        weight, wide_range = self._weight, self._dtype == torch.bfloat16
        factors = weight.codes.new_ones(len(weight.codes), dtype=torch.float32)
        if not weight.code.is_integer:
            if weight.scales is None:
                return "NO_SCALES", [], factors
            if wide_range and weight.scales.dtype in _BYTE_SCALES:
                return (
                    _BYTE_SCALES[weight.scales.dtype],
                    [self._bytes(self._pairs(weight.scales.view(torch.uint8)))],
                    factors,
                )

        if (scales := weight.float_scales()) is None:
            scales = factors[:, None].expand(-1, ceil_div(weight.stored_columns, weight.group))
        if normalize:
            # A power of two moves to the row's scale, so that any checkpoint's scales fit the range of an element.
            sizes = scales.abs() if weight.offsets is None else scales.abs().maximum(weight.offsets.abs() / 256)
            factors = sizes.amax(1).clamp(min=2.0**-90).log2().ceil().exp2()
        pairs = [self._pairs(scales / factors[:, None])]
        if weight.offsets is not None:
            pairs.append(self._pairs(weight.offsets / factors[:, None]))
        elif weight.zeros is not None:
            pairs.append(self._pairs(weight.zeros / -_CODE_DIVISOR))
        if weight.code.is_integer and wide_range and len(pairs) == 1:
            pairs[0] = pairs[0] * _ONE_FMA_GAIN
            pairs[0][..., 1] /= 16 if weight.code.bits == 4 else 1  # These rows have the high nibbles.
            factors = factors * _ONE_FMA_SHORTFALL
        elif weight.code.is_integer:
            pairs[0] = pairs[0] * _CODE_DIVISOR
        return "ELEMENT_SCALES", [self._bytes(values.to(self._dtype)) for values in pairs], factors

    def _pairs(self, by_group: Tensor) -> Tensor:
        """[tile, k-block, group, g, half]"""
        groups = PACKED_BLOCK_K // self._group
        values = self._in_k_blocks(by_group.repeat_interleave(self._weight.group // self._group, dim=1), groups)
        return values.view(-1, 2, 8, len(self._k_blocks), groups).permute(0, 3, 4, 2, 1)

    @staticmethod
    def _bytes(pairs: Tensor) -> Tensor:
        return pairs.flatten(2).contiguous().view(torch.uint8)


def _with_fp8_operands(matrix: Matrix, weight: QuantizedWeight, dtype: torch.dtype, gpu: Gpu) -> Matrix:
    """cuBLASLt takes E4M3 codes as they lie, if they are not padded and are scaled the way the activations are."""
    if weight.activations is None or weight.code is not Code.E4M3 or matrix.data.shape != weight.shape:
        return matrix
    if weight.column_offset or weight.order is not None or dtype != torch.bfloat16:
        return matrix
    scales, by_group = weight.float_scales(), weight.activations.scaling == "group"
    if not (gpu.has_block_fp8 if by_group else gpu.has_fp8):
        return matrix
    if scales is None and not by_group and weight.row_scales is not None:
        return replace(matrix, activations=weight.activations, fp8_scales=weight.row_scales[None])
    if scales is not None and by_group and weight.group == PACKED_BLOCK_K and weight.row_scales is None:
        return replace(matrix, activations=weight.activations, fp8_scales=scales.T.contiguous())
    return matrix
