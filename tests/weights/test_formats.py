import itertools
from dataclasses import replace

import pytest
import torch

from oarlock.weights.formats.codes import E2M1, pack, unpack
from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.formats.quantized import Code, Fp8Activations, QuantizedWeight
from oarlock.weights.formats.weight import concat_rows, same_format
from tests.weights.writers import words


def packed(rows=3, **changes):
    generator = torch.Generator().manual_seed(rows)
    codes = torch.randint(256, (rows, 42), dtype=torch.uint8, generator=generator)
    zeros = torch.randint(16, (rows, 3), dtype=torch.uint8, generator=generator)
    scales = torch.randn(rows, 3, generator=generator).half()
    return replace(QuantizedWeight(Code.UINT4, codes, 75, scales, 32, column_offset=8, zeros=zeros), **changes)


def dense(rows=3, columns=75, dtype=torch.bfloat16):
    return DenseWeight(torch.arange(rows * columns).view(rows, columns).to(dtype))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_codes_of_any_width_are_unpacked(bits):
    codes = torch.randint(2**bits, (3, 77), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    stream = words(codes, bits).view(torch.uint8)[:, : -(-77 * bits // 8)]
    assert torch.equal(unpack(stream, bits)[:, :77], codes)
    if bits in (4, 8):
        assert torch.equal(pack(codes, bits), stream)


def test_values_follow_the_formula():
    codes, scales = torch.tensor([[0x21] * 8 + [0xF3] * 8], dtype=torch.uint8), torch.tensor([[2.0, 4.0]])

    def values(code=Code.UINT4, scales=scales, **fields):
        return (
            QuantizedWeight(code, codes, 4, scales, 16, **{"column_offset": 14} | fields)
            .dequantize(torch.float32)
            .tolist()
        )

    assert values() == [[-14, -12, -20, 28]]
    assert values(zeros=torch.tensor([[1, 3]], dtype=torch.uint8)) == [[0, 2, 0, 48]]
    assert values(offsets=torch.tensor([[0.5, -1]]), row_scales=torch.tensor([2.0])) == [[5, 9, 22, 118]]
    assert values(Code.TABLE4, torch.tensor([[126, 128]], dtype=torch.uint8), table=E2M1) == [[0.25, 0.5, 3, -12]]
    order = torch.full((32,), -1, dtype=torch.int32).index_put([torch.tensor([17, 0, 16, 1])], torch.arange(4).int())
    assert values(column_offset=0, order=order) == [[28, -14, -20, -12]]


@pytest.mark.parametrize("make", [dense, packed, lambda rows: packed(rows, zeros=None)])
def test_rows_can_be_joined_and_reordered(make):
    weights, order = [make(2), make(5)], torch.tensor([6, 0, 3])
    expected = torch.cat([weight.dequantize(torch.float32) for weight in weights])
    joined = concat_rows(weights)
    assert torch.equal(joined.dequantize(torch.float32), expected)
    assert torch.equal(joined.map_rows(lambda tensor: tensor[order]).dequantize(torch.float32), expected[order])


def test_weights_of_different_layouts_are_not_joined():
    changes = [
        {},
        {"code": Code.UINT8},
        {"columns": 76},
        {"group": 64},
        {"column_offset": 0},
        {"zeros": None},
        {"scales": torch.ones(3, 3)},
        {"table": E2M1},
        {"order": torch.arange(80)},
        {"order": torch.arange(80).flip(0)},
        {"activations": Fp8Activations("static", 1)},
        {"activations": Fp8Activations("static", 2)},
    ]
    weights = [dense(), dense(columns=8), dense(dtype=torch.float16), *(packed(**change) for change in changes)]
    for pair in itertools.combinations(weights, 2):
        assert not same_format(pair)
        with pytest.raises(ValueError, match="cannot join"):
            concat_rows(pair)
