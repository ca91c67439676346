"""Gated DeltaNet on both back ends, against the recurrence written out token by token in float64."""

import random
import sys
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

from oarlock.core.cache import checkpoint_of
from oarlock.core.plan import StepLimits
from oarlock.kernels.operands import DeltaHeads, DeltaInputs, StatePieces
from oarlock.kernels.state import Purpose, StepShape
from oarlock.models.blocks.delta_net import DeltaNetSpec
from oarlock.models.sharding import Shard
from tests.kernels.rig import CPU, Rig, Target


class Geometry(NamedTuple):
    spec: DeltaNetSpec
    shard: Shard = Shard()
    dtype: torch.dtype = torch.bfloat16


GEOMETRIES = {
    "usual": Geometry(DeltaNetSpec(1, 2, 128, 128, 4)),
    "uneven-shard": Geometry(DeltaNetSpec(3, 9, 64, 64, 4), Shard(1, 2)),
    "wide-values": Geometry(DeltaNetSpec(2, 2, 64, 128, 5), dtype=torch.float16),
    "large-group": Geometry(DeltaNetSpec(1, 5, 128, 64, 2)),
}


class Layer:
    """One layer with a fixed text of inputs for each slot. Without a target, it runs on the reference."""

    def __init__(self, target, geometry, slots=3, length=200, step_tokens=256):
        spec, shard, dtype = geometry
        self.rig = rig = Rig(
            target or Target(True, False, None), dtype, StepLimits(slots, step_tokens, 64, length + 16)
        )
        self.backend, self.exact = (rig.cuda, False) if target else (rig.reference, True)
        self.place = rig.ours if target else torch.clone
        self.state, device, ours = self.backend.state, rig.device if target else CPU, spec.heads(shard)
        count = len(ours.queries)
        # Memories from a fraction of a token to thousands.
        rates, biases = torch.logspace(-2.5, 1.5, count), rig.random(count)
        self.key_heads = [head // ours.group - ours.kv.start for head in ours.queries]
        shared = rig.random(len(ours.kv), spec.taps, 2 * spec.key_dim)[self.key_heads]
        taps = torch.cat((shared, rig.random(count, spec.taps, spec.value_dim)), dim=2) / 2
        weights = taps, rates, biases, 1 + rig.random(spec.value_dim) / 4
        self.plain_heads = DeltaHeads(spec, ours, *weights, 1e-6)
        taps, *floats = (each.to(device) for each in weights)
        self.heads = DeltaHeads(spec, ours, taps.to(self.backend.ops.dtype), *floats, 1e-6)
        self.widths = [len(ours.kv) * spec.key_dim] * 2 + [count * spec.value_dim] * 2 + [count] * 2
        width = -(-sum(self.widths) // 8) * 8
        # Keys that resemble each other make the updates within a chunk depend on each other.
        self.texts = (rig.random(slots, length + 16, width) + rig.random(slots, 1, width)).to(dtype).float()
        self.expected = [self._recurrence(text) for text in self.texts]
        self.pieces = [self._scattered(part, slots, device) for part in spec.cache(shard, 2).parts]
        self.state.snapshot_at.fill_(-1)
        self.backend.ops.reserve_delta_rule(self.heads)

    def _scattered(self, part, slots, device):
        """Two pieces to a page, after one of another layer's. They start as NaN."""
        pages = part.count // 2 + 1
        table = torch.randperm(2 * slots * pages, generator=self.rig.generator).view(slots, -1).int()
        pool = torch.full((table.numel(), 2 * part.nbytes + 128), 255, dtype=torch.uint8, device=device)
        return StatePieces(pool, table.to(device), pages, 1, part.nbytes)

    def _recurrence(self, text):
        heads, spec, count = self.plain_heads, self.plain_heads.spec, self.widths[-1]
        queries, keys, values, gates, betas, steps = text[:, : sum(self.widths)].double().split(self.widths, 1)
        shared = [each.view(len(text), -1, spec.key_dim)[:, self.key_heads] for each in (queries, keys)]
        channels = torch.cat((*shared, values.view(len(text), count, -1)), 2).flatten(1).T
        taps = heads.taps.double().transpose(1, 2).reshape(-1, 1, spec.taps)
        mixed = functional.silu(functional.conv1d(functional.pad(channels, (spec.taps - 1, 0)), taps, groups=len(taps)))
        queries, keys, values = mixed.T.view(len(text), count, -1).split([spec.key_dim] * 2 + [spec.value_dim], 2)
        queries, keys = (functional.normalize(each, dim=2)[..., None] for each in (queries, keys))
        decays = (-heads.decay_rates * functional.softplus(steps + heads.step_biases)).exp()
        matrix, outputs = torch.zeros(count, spec.value_dim, spec.key_dim, dtype=torch.float64), []
        for query, key, value, beta, decay in zip(queries, keys, values, betas.sigmoid(), decays, strict=True):
            matrix *= decay[:, None, None]
            matrix += beta[:, None, None] * (value[..., None] - matrix @ key) * key.mT
            outputs.append((matrix @ query)[..., 0] / spec.key_dim**0.5)
        normed = functional.rms_norm(torch.stack(outputs), [spec.value_dim], heads.gain.double(), heads.eps)
        return (normed.flatten(1) * functional.silu(gates)).float()

    def step(self, *segments, purpose=Purpose.PLAIN, tokens=None, right=sys.maxsize, inverse_perm=None):
        """Checks each (slot, start, count), and returns their outputs. Inputs past the first `right` are rejected."""
        state, total = self.state, sum(count for *_, count in segments)
        decoding = total == len(segments) and purpose is not Purpose.VERIFY
        shape = StepShape(tokens or total + 3, decoding, purpose=purpose)
        rows, first = torch.full((shape.tokens, self.texts.shape[2]), torch.nan), 0
        for index, (slot, start, count) in enumerate(segments):
            drafts = 7 if purpose is Purpose.DRAFT else count - 1
            if purpose is not Purpose.DRAFT:
                state.lengths[slot] = start
            state.segments[index] = torch.tensor([slot, -1, count, 0, first, 0, drafts])
            rows[first : first + count] = self.texts[slot, start : start + count]
            rows[first + min(right, count) : first + count] *= -1
            first += count
        state.segment_count.fill_(len(segments))
        if purpose is not Purpose.DRAFT:
            state.drafted.zero_()
        self.backend.ops.begin_step(shape)
        self.rig.settle()
        inputs = DeltaInputs(*self.place(rows)[:, : sum(self.widths)].split(self.widths, 1))
        out = torch.full_like(inputs.values, torch.nan, memory_format=torch.contiguous_format)
        permuted = self.backend.ops.delta_rule(inputs, self.heads, self.pieces, shape, inverse_perm, out).ordered
        outputs = (out[:, inverse_perm] if permuted else out)[:total].cpu().split([count for *_, count in segments])
        for (slot, start, _), got in zip(segments, outputs, strict=True):
            if len(got := got[:right]):
                self._check(got.float(), self.expected[slot][start : start + len(got)])
        return outputs

    def _check(self, got, want):
        """Rows whose terms nearly cancel are the least accurate, and the norm then scales them up."""
        unit = 2e-5 if self.exact else torch.finfo(self.rig.dtype).eps
        error = (got - want).norm(dim=1) / want.norm(dim=1)
        assert error.max() < 12 * unit and (len(error) < 8 or error.median() < unit), error

    def restore(self, source, target, position, snapshot):
        """As the scheduler does, from a snapshot or from the checkpoint of a sequence that has ended."""
        for part, is_saved in zip(self.pieces, (True, True, False), strict=True):
            for head in range(self.widths[-1]):
                part.piece(target, head)[:] = part.piece(source, head, snapshot) if is_saved else 255
        self.texts[target], self.expected[target] = self.texts[source], self.expected[source]
        self.state.origins[target], self.state.snapshot_at[target] = position, -1


def run_chunks_and_snapshots(layer):
    layer.state.snapshot_at[:2] = 64
    layer.step((0, 0, 70), (1, 0, 1), (2, 0, 17))
    layer.step((2, 17, 1), (1, 1, 100), (0, 69, 30))  # A late mask took a token back.
    layer.restore(1, 2, 64, snapshot=True)
    layer.step((2, 64, 33), (0, 99, 1), (1, 101, 1))
    layer.restore(0, 2, 64, snapshot=True)
    layer.step((2, 64, 17), (1, 102, 12), tokens=32)
    layer.restore(1, 0, checkpoint_of(114), snapshot=False)
    layer.step((0, 112, 1), (2, 81, 1))
    layer.state.origins[0] = 0
    layer.step((0, 0, 1))  # A new request in a slot that was used.
    layer.step((0, 1, 33))


def run_random_steps(layer, seed, steps):
    """Each slot is at a length of its own. Drafts are made, then verified, and some are rejected."""
    draw, lengths = random.Random(seed), [0] * len(layer.texts)
    for _ in range(steps):
        slots = [slot for slot, length in enumerate(lengths) if length < layer.texts.shape[1] - 80]
        slots = draw.sample(slots, min(len(slots), draw.randint(1, 3)))
        if not slots:
            return
        if draw.random() < 0.5 or not all(lengths[slot] for slot in slots):
            counts = [draw.choice([1, 1, 2, 9, 16, 17, 31, 60]) for _ in slots]
            starts = [lengths[slot] - (lengths[slot] > 0 and draw.random() < 0.2) for slot in slots]
            layer.step(*zip(slots, starts, counts, strict=True))
            for slot, start, count in zip(slots, starts, counts, strict=True):
                lengths[slot] = start + count
            continue
        slots, count = slots[:2], draw.choice([1, 2, 8, 16])
        layer.state.lengths.copy_(torch.tensor(lengths))
        layer.state.drafted.zero_()
        for depth in range(draw.choice([0, 2])):
            layer.step(*((slot, lengths[slot] + depth, 1) for slot in slots), purpose=Purpose.DRAFT, right=1 - depth)
        accepted = draw.choice([1, count, draw.randint(1, count)])
        layer.step(*((slot, lengths[slot], count) for slot in slots), purpose=Purpose.VERIFY, tokens=32, right=accepted)
        for slot in slots:
            lengths[slot] += accepted


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_the_reference_follows_the_recurrence(geometry):
    run_chunks_and_snapshots(Layer(None, GEOMETRIES[geometry], length=120))
    run_random_steps(Layer(None, GEOMETRIES[geometry]), seed=len(geometry), steps=40)


@pytest.mark.covers("delta_chunks", "delta_scan", "delta_decode", geometry="uneven-shard")
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_chunks_snapshots_and_reused_slots(target, geometry):
    run_chunks_and_snapshots(Layer(target, GEOMETRIES[geometry], length=120))


@pytest.mark.parametrize("geometry", ["usual", "uneven-shard"])
def test_drafts_and_rollbacks_leave_no_trace(target, geometry):
    for seed in range(1 if target.emulated else 3):
        run_random_steps(Layer(target, GEOMETRIES[geometry]), seed, steps=16 if target.emulated else 40)


@pytest.mark.covers("delta_decode")
def test_a_token_has_the_same_bits_in_any_small_step(target):
    geometry = GEOMETRIES["uneven-shard" if target.emulated else "usual"]
    alone, together = Layer(target, geometry, length=80), Layer(target, geometry, length=80)
    want = torch.cat([alone.step((0, position, 1))[0] for position in range(70)])
    order = torch.randperm(together.widths[2]).int().to(target.device)
    together.state.snapshot_at[0] = 64
    got = [
        together.step((0, 0, 15), (1, 0, 17), tokens=32)[0],
        together.step((0, 15, 16), purpose=Purpose.VERIFY, right=1)[0][:1],
        together.step((1, 17, 16), (0, 16, 16), purpose=Purpose.VERIFY, tokens=32)[1],
        together.step((0, 32, 1), inverse_perm=order)[0],
        together.step((0, 33, 32), tokens=32)[0][:-1],
    ]
    together.restore(0, 2, 64, snapshot=True)
    assert torch.equal(torch.cat([*got, together.step((2, 64, 6))[0]]), want)


def test_a_draft_model_that_skips_positions_stays_finite(target):
    layer = Layer(target, GEOMETRIES["uneven-shard"])
    layer.step((0, 0, 3))
    for start, count in ((5, 1), (70, 2), (120, 40)):
        assert layer.step((0, start, count), right=0)[0].isfinite().all()


def test_many_long_sequences_of_a_real_shape(target):
    if target.emulated:
        pytest.skip("slow to emulate")
    layer = Layer(target, Geometry(DeltaNetSpec(1, 3, 128, 128, 4)), slots=2, length=3000, step_tokens=4096)
    layer.step((0, 0, 2048), (1, 0, 1500))
    layer.step((1, 1500, 1), (0, 2048, 900))
    layer = Layer(target, Geometry(DeltaNetSpec(8, 24, 64, 64, 4)), slots=64, length=24, step_tokens=2048)
    layer.step(*((slot, 0, 1 + slot % 20) for slot in range(64)))
    for count in (64, 32):
        layer.step(*((slot, 1 + slot % 20 + (count == 32), 1) for slot in range(count)), tokens=count)
