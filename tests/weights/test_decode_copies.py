from typing import get_args

import pytest
import torch

from oarlock.core.settings import DecodeCopy
from oarlock.weights.formats import codes
from oarlock.weights.formats.decode_copies import make_copy

KINDS = get_args(DecodeCopy)


def weight(rows=24, columns=333):
    """Rows of very different sizes."""
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
    return (values * torch.logspace(-4, 3, rows)[:, None]).bfloat16()


def tensors(copy):
    parts = (copy.base, copy.correction) if hasattr(copy, "base") else (copy,)
    return [tensor for part in parts for tensor in part.tensors.values()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "error", "bits"), [("fp8", 0.032, 8.2), ("fp8+int4", 0.0055, 12.4), ("int4", 0.125, 4.2)]
)
def test_every_row_of_a_copy_is_close_and_small(kind, error, bits, device):
    exact = weight().to(device)
    copy = make_copy(exact, kind)
    assert ((copy.dequantize(torch.float32) - exact).norm(dim=1) < error * exact.float().norm(dim=1)).all()
    assert 8 * sum(tensor.nbytes for tensor in tensors(copy)) < bits * exact.numel()


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_stay_zeros(kind):
    exact = weight()
    exact[3], exact[:, 128:256] = 0, 0
    values = make_copy(exact, kind).dequantize(torch.float32)
    assert values.isfinite().all() and not values[exact == 0].any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_is_the_same_when_made_in_blocks_and_has_its_form_on_the_meta_device(kind, monkeypatch):
    at_once, planned = tensors(make_copy(weight(), kind)), tensors(make_copy(weight().to("meta"), kind))
    assert [(each.shape, each.dtype) for each in planned] == [(each.shape, each.dtype) for each in at_once]
    monkeypatch.setattr(codes, "_BLOCK_ELEMENTS", 2000)
    torch.testing.assert_close(tensors(make_copy(weight(), kind)), at_once, rtol=0, atol=0)
