import pytest
import torch

from oarlock.kernels.operands import Change
from oarlock.models.builder import make_norm
from tests.kernels.rig import Rig


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 8), (40, 576), (9, 8200)])
def test_add_norm_matches_reference(target, tokens, hidden):
    rig = Rig(target)
    residual, delta, gains = rig.random(tokens, hidden), rig.random(tokens, hidden), rig.random(2, hidden)
    ours, got, want = rig.ours(residual), rig.poisoned(tokens, hidden), torch.empty(tokens, hidden)

    def cases(delta, gains):
        first, second = (make_norm(gain, 0.1) for gain in gains)
        return [
            (None, first),
            (Change(delta), first),
            (Change(delta, second, 0.7), first),
            (Change(delta, second), None),
        ]

    for on_device, on_host in zip(cases(rig.ours(delta), gains.to(rig.device)), cases(delta, gains), strict=True):
        normed = rig.cuda.add_norm(ours, *on_device, got).values
        rig.assert_close(normed, rig.reference.add_norm(residual, *on_host, want).values, roundings=3)
        rig.assert_close(ours, residual)


def test_gather_rows_gives_zeros_for_a_negative_index(target):
    rig = Rig(target)
    table, got = rig.random(5, 4200), rig.poisoned(3, 4200)
    rig.cuda.gather_rows(rig.ours(table), torch.tensor([4, -1, 0], dtype=torch.int32, device=rig.device), got)
    assert torch.equal(got.cpu().float(), torch.stack([table[4], torch.zeros(4200), table[0]]))
