import pytest
import torch

from oarlock.kernels.cuda.peers import Peers, inbox_bytes
from oarlock.kernels.limits import PEER_ALL_REDUCE_TOKENS
from oarlock.kernels.operands import ResidualUpdate
from oarlock.models.layers.loader import make_norm
from tests.kernels.rig import Rig


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 8), (40, 576), (9, 8200)])
@pytest.mark.covers("add_norm")
def test_add_norm_matches_reference(target, tokens, hidden):
    rig = Rig(target)
    residual, delta, gains = rig.random(tokens, hidden), rig.random(tokens, hidden), rig.random(2, hidden)
    ours, got, want = rig.ours(residual), rig.poisoned(tokens, hidden), torch.empty(tokens, hidden)

    def cases(delta, gains):
        first, second = (make_norm(gain, 0.1) for gain in gains)
        return [
            (None, first),
            (ResidualUpdate(delta), first),
            (ResidualUpdate(delta, second, 0.7), first),
            (ResidualUpdate(delta, second), None),
        ]

    for on_device, on_host in zip(cases(rig.ours(delta), gains.to(rig.device)), cases(delta, gains), strict=True):
        normed = rig.cuda.ops.add_norm(ours, *on_device, got).values
        rig.assert_close(normed, rig.reference.ops.add_norm(residual, *on_host, want).values, roundings=3)
        rig.assert_close(ours, residual)


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 72), (40, 4200)])
@pytest.mark.covers("add_norm", tokens=3)
def test_add_norm_takes_stacks_of_branches_and_of_gains(target, tokens, hidden):
    rig = Rig(target)
    residual, gains = rig.random(tokens, hidden), rig.random(6, hidden)
    branches = rig.random(2, tokens, hidden) * torch.tensor([0.25, 16])[:, None, None]

    def run(ops, residual, branches, gains, out):
        update = ResidualUpdate(branches, make_norm(gains[0], 0.1), 0.7, branch_norm=make_norm(gains[1:3], 0.1))
        return ops.add_norm(residual, update, make_norm(gains[3:], 0.1), out).values

    got = run(
        rig.cuda.ops, rig.ours(residual), rig.ours(branches), gains.to(rig.device), rig.poisoned(3, tokens, hidden)
    )
    rig.assert_close(
        got, run(rig.reference.ops, residual, branches, gains, torch.empty(3, tokens, hidden)), roundings=3
    )


@pytest.mark.covers("gather_rows")
def test_gather_rows_gives_zeros_for_a_negative_index(target):
    rig = Rig(target)
    table, got = rig.random(5, 4200), rig.poisoned(3, 4200)
    rig.cuda.ops.gather_rows(rig.ours(table), torch.tensor([4, -1, 0], dtype=torch.int32, device=rig.device), got)
    assert torch.equal(got.cpu().float(), torch.stack([table[4], torch.zeros(4200), table[0]]))


def peer_rig(target, hidden, patience_seconds):
    """As rank 1 of 3. Inboxes are [rank, turn, token, sender, pair, (elements, number of the exchange)]."""
    rig = Rig(target)
    inboxes = torch.zeros(3, inbox_bytes(3, hidden) // 4, dtype=torch.int32, device=rig.device)
    addresses = torch.tensor([inbox.data_ptr() for inbox in inboxes], device=rig.device)
    rig.cuda.ops.use_peers(Peers.at(addresses, 1, hidden, patience_seconds))
    return rig, inboxes.view(3, 2, PEER_ALL_REDUCE_TOKENS, 3, -1, 2)


@pytest.mark.covers("add_norm")
def test_add_norm_sends_its_part_to_its_peers_and_adds_theirs_in_rank_order(target):
    rig, inboxes = peer_rig(target, 4200, patience_seconds=5)
    for exchange in (1, 2, 3):
        parts = rig.ours(rig.random(3, 5, 4200) * torch.tensor([300, 1, 0.01])[:, None, None])
        letters = torch.stack((parts.view(torch.int32), torch.full_like(parts.view(torch.int32), exchange)), dim=-1)
        inboxes[1, exchange % 2, :5, ::2] = letters[::2].transpose(0, 1)
        residual = torch.zeros_like(parts[0])
        rig.cuda.ops.add_norm(residual, ResidualUpdate(parts[1], partial=True), None, residual)
        assert torch.equal(residual, (parts[0].float() + parts[1] + parts[2]).to(rig.dtype))
        assert all(torch.equal(inboxes[peer, exchange % 2, :5, 1], letters[1]) for peer in (0, 2))


def test_the_wait_for_a_peer_is_bounded(target):
    if not target.emulated:
        pytest.skip("the failure would end this process's use of the GPU")
    rig, _inboxes = peer_rig(target, 64, patience_seconds=0.1)
    residual = rig.ours(rig.random(1, 64))
    with pytest.raises(AssertionError, match="trap"):
        rig.cuda.ops.add_norm(residual, ResidualUpdate(residual.clone(), partial=True), None, residual)
