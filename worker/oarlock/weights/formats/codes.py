"""Packs codes into bytes and back, lowest bits first, on any device."""

from math import gcd
from statistics import NormalDist

import torch
from torch import Tensor
from torch.nn.functional import pad

E2M1 = tuple(sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_QUANTILES = [NormalDist().inv_cdf(0.5 + 0.4677083 * step / (8 if step > 0 else 7)) for step in range(-7, 9)]
NF4 = tuple(quantile / _QUANTILES[-1] for quantile in _QUANTILES)
E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max
_BLOCK_ELEMENTS = 2**24


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 [rows, n] of 4 or 8 bits each to uint8 [rows, bytes]."""
    if bits == 8:
        return codes
    codes = pad(codes, (0, codes.shape[1] % 2))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def unpack(stream: Tensor, bits: int) -> Tensor:
    """uint8 [rows, bytes] to a byte for each code, filled up to a multiple of 8 codes. A code may cross bytes."""
    if bits == 8:
        return stream
    period = 8 // gcd(bits, 8)  # How many codes end on the edge of a byte.
    octets = pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, period * bits // 8))
    codes = []
    for byte, shift in (divmod(place * bits, 8) for place in range(period)):
        code = octets[..., byte] >> shift
        if shift + bits > 8:
            code |= octets[..., byte + 1] << 8 - shift
        codes.append(code & 2**bits - 1)
    return torch.stack(codes, dim=-1).flatten(1)


def to_e4m3(values: Tensor) -> Tensor:
    """Saturates, where a plain conversion would give NaN."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def row_blocks(matrix: Tensor) -> tuple[Tensor, ...]:
    """Runs of rows to work on one after another, so that temporaries stay small."""
    return (matrix,) if matrix.is_meta else matrix.split(max(1, _BLOCK_ELEMENTS // matrix.shape[1]))
