"""Gated DeltaNet, one segment at a time.

Queries, keys and values go through a causal convolution and a SiLU, and queries and keys then get unit length. With
decay = exp(-rate * softplus(step + bias)), each token does this to its head's matrix S:

    S *= decay;  S += sigmoid(beta) * (value - S key) key^T;  output = S query / sqrt(key_dim)

A slot keeps S and the convolution's window at its checkpoint, and the inputs of later tokens in a ring.
"""

from collections.abc import Sequence
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from oarlock.core.cache import checkpoint_of
from oarlock.kernels.operands import DeltaHeads, DeltaInputs, StatePieces
from oarlock.kernels.reference.attention import rms_norm
from oarlock.kernels.state import POSITION, SLOT_INDEX, DeviceState, Purpose
from oarlock.models.blocks.delta_net import RING_TOKENS

_TOKENS_AT_ONCE = 64


def delta_rule(
    state: DeviceState,
    inputs: DeltaInputs,
    heads: DeltaHeads,
    pieces: Sequence[StatePieces],
    purpose: Purpose,
    out: Tensor,
) -> None:
    spec, shard, count = heads.spec, heads.shard, len(heads.shard.queries)
    key_heads = (torch.arange(count) + shard.skew) // shard.group
    shared = [each.unflatten(1, (-1, spec.key_dim))[:, key_heads] for each in (inputs.queries, inputs.keys)]
    own = [each.unflatten(1, (count, -1)) for each in (inputs.values, inputs.betas, inputs.steps)]
    by_head, first = torch.cat(shared + own, dim=2).transpose(0, 1), 0
    for slot, run in groupby(state.tokens[: len(out), SLOT_INDEX].tolist()):
        ours = slice(first, first := first + len(list(run)))
        if slot >= 0:
            start = int(state.tokens[ours.start, POSITION])
            outputs = _run_segment(state, slot, start, by_head[:, ours], heads, pieces, purpose).transpose(0, 1)
            out[ours] = rms_norm(outputs, heads.gain, heads.eps).flatten(1) * functional.silu(inputs.gates[ours])


def _run_segment(
    state: DeviceState,
    slot: int,
    start: int,
    new: Tensor,
    heads: DeltaHeads,
    pieces: Sequence[StatePieces],
    purpose: Purpose,
) -> Tensor:
    """`new` is [heads, tokens, a head's channels, its beta and its step]."""
    spec, (count, tokens, width), end = heads.spec, new.shape, start + new.shape[1]
    matrices, windows, rings = (_floats(part, slot, count) for part in pieces)
    stored_checkpoint = rings[0][-1:].view(torch.int32)
    rings = [ring[: RING_TOKENS * width].view(RING_TOKENS, width) for ring in rings]
    if start == state.origins[slot]:
        stored_checkpoint.fill_(start)
        for ring in rings:
            ring.zero_()  # A draft model may skip positions, and so read what it never wrote.
    checkpoint = int(stored_checkpoint)
    matrix = torch.stack(matrices).view(count, spec.value_dim, spec.key_dim)
    window = torch.stack(windows).view(count, spec.taps - 1, spec.head_channels)
    if checkpoint == 0:
        matrix, window = torch.zeros_like(matrix), torch.zeros_like(window)

    first = max(checkpoint, start - RING_TOKENS)
    inputs = torch.cat((torch.stack(rings)[:, torch.arange(first, start) % RING_TOKENS], new), dim=1)
    unmixed = torch.cat((window, inputs[..., :-2]), dim=1)
    mixed = functional.silu((unmixed.unfold(1, spec.taps, 1) * heads.taps.transpose(1, 2)[:, None]).sum(-1))
    queries, keys, values = mixed.split_with_sizes([spec.key_dim, spec.key_dim, spec.value_dim], dim=2)
    queries, keys = (each * (each.square().sum(2, keepdim=True) + 1e-6).rsqrt() for each in (queries, keys))
    log_decays = -heads.decay_rates[:, None] * functional.softplus(inputs[..., -1] + heads.step_biases[:, None])
    operands = queries * spec.key_dim**-0.5, keys, values, inputs[..., -2].sigmoid(), log_decays

    tentative = purpose in (Purpose.DRAFT, Purpose.VERIFY)
    saves = [(int(state.snapshot_at[slot]), True)] if not tentative and start <= state.snapshot_at[slot] < end else []
    if (moved := checkpoint_of(int(state.lengths[slot]) if tentative else end)) > checkpoint:
        saves.append((moved, False))
        stored_checkpoint.fill_(moved)
    outputs = []
    for at, until in pairwise(sorted({*range(first, end, _TOKENS_AT_ONCE), end, *(at for at, _ in saves)})):
        for is_snapshot in (is_snapshot for position, is_snapshot in saves if position == at):
            for part, saved in zip(pieces, (matrix, unmixed[:, at - first :][:, : spec.taps - 1]), strict=False):
                for piece, of_head in zip(_floats(part, slot, count, is_snapshot), saved, strict=True):
                    piece.copy_(of_head.flatten())
        output, matrix = _advance(matrix, *(each[:, at - first : until - first] for each in operands))
        outputs.append(output)
    latest = new[:, -RING_TOKENS:]
    for ring, of_head in zip(rings, latest, strict=True):
        ring[torch.arange(end - len(of_head), end) % RING_TOKENS] = of_head
    return torch.cat(outputs, dim=1)[:, -tokens:]


def _floats(part: StatePieces, slot: int, count: int, snapshot: bool = False) -> list[Tensor]:
    return [part.piece(slot, head, snapshot).view(torch.float32) for head in range(count)]


def _advance(
    matrix: Tensor, queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs of several tokens, and the matrix after them. Each update depends linearly on the earlier ones."""
    total, betas = log_decays.double().cumsum(1)[..., None], betas[..., None]
    decays, between = total.exp().float(), (total - total.mT).exp().tril().float()
    errors = betas * (values - decays * keys @ matrix.mT)
    updates = torch.linalg.solve_triangular(betas * between * (keys @ keys.mT), errors, upper=False, unitriangular=True)
    outputs = decays * queries @ matrix.mT + between * (queries @ keys.mT) @ updates
    return outputs, decays[:, -1:] * matrix + (between[:, -1, :, None] * updates).mT @ keys
