import itertools

import pytest
import torch

from oarlock.formats.dense import DenseWeight
from oarlock.formats.packed_int import PackedIntWeight
from oarlock.formats.weight import concat_rows, same_format


def packed(rows=3, columns=75, group=32, lead=8, symmetric=False, dtype=torch.float16):
    generator = torch.Generator().manual_seed(rows)
    words, groups = -(-(lead + columns) // 8), -(-(lead + columns) // group)
    codes = torch.randint(-(2**31), 2**31, (rows, words), dtype=torch.int32, generator=generator)
    zeros = None if symmetric else torch.randint(16, (rows, groups), dtype=torch.uint8, generator=generator)
    return PackedIntWeight(codes, torch.randn(rows, groups, generator=generator).to(dtype), zeros, group, lead, columns)


def dense(rows=3, columns=75, dtype=torch.bfloat16):
    return DenseWeight(torch.arange(rows * columns).view(rows, columns).to(dtype))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("columns", "group", "lead"), [(64, 32, 0), (75, 32, 24), (8, 96, 88), (130, 256, 0)])
def test_packed_values_follow_the_formula(columns, group, lead, symmetric):
    weight = packed(3, columns, group, lead, symmetric)
    values = weight.dequantize(torch.float32)
    assert weight.shape == values.shape == (3, columns)
    for row, column in itertools.product(range(3), range(columns)):
        stored = lead + column
        code = int(weight.codes[row, stored // 8]) >> 4 * (stored % 8) & 15
        zero = 8 if symmetric else int(weight.zeros[row, stored // group])
        assert values[row, column] == (code - zero) * float(weight.scales[row, stored // group])
    assert torch.equal(weight.dequantize(torch.bfloat16), values.bfloat16())


@pytest.mark.parametrize("make", [dense, packed, lambda rows: packed(rows, symmetric=True)])
def test_rows_can_be_joined_and_reordered(make):
    weights, order = [make(2), make(5)], torch.tensor([6, 0, 3])
    expected = torch.cat([weight.dequantize(torch.float32) for weight in weights])
    joined = concat_rows(weights)
    assert torch.equal(joined.dequantize(torch.float32), expected)
    assert torch.equal(joined.map_rows(lambda tensor: tensor[order]).dequantize(torch.float32), expected[order])


def test_weights_of_different_layouts_are_not_joined():
    changes = [{}, {"columns": 76}, {"group": 64}, {"lead": 0}, {"symmetric": True}, {"dtype": torch.bfloat16}]
    weights = [dense(), dense(columns=8), dense(dtype=torch.float16), *(packed(**change) for change in changes)]
    for pair in itertools.combinations(weights, 2):
        assert not same_format(pair)
        with pytest.raises(ValueError, match="cannot join"):
            concat_rows(pair)
