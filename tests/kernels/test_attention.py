from dataclasses import replace

import pytest
import torch

from oarlock.core.arithmetic import ceil_div
from oarlock.core.plan import PAGE_TOKENS, StepLimits
from oarlock.core.sharding import HeadShard
from oarlock.core.spec import AttentionSpec, RopeSpec
from oarlock.kernels.backend import Heads, KvPages, Qkv
from oarlock.kernels.buffers import Region
from oarlock.kernels.state import DenseBatch, StepShape
from oarlock.layers.attention import rope_angles
from tests.kernels.rig import Rig

CONTEXT = 2000
# query heads on this rank, group, key and value dim, pairing and rotary dim, head norms, dtype
GEOMETRIES = {
    "llama": (range(8), 4, 128, 128, 128, 128, False, torch.bfloat16),
    "uneven-shard": (range(5, 9), 3, 64, 64, 64, 64, False, torch.float16),
    "wide-group-partial-rope": (range(1, 12), 12, 80, 80, 32, 32, True, torch.bfloat16),
    "narrow-values-proportional-rope": (range(2), 1, 192, 128, 192, 48, True, torch.bfloat16),
    "large-heads": (range(8), 8, 256, 256, 256, 256, False, torch.bfloat16),
    "tiny-heads": (range(4), 2, 24, 24, 24, 24, False, torch.bfloat16),
}


class Case:
    """Rows of (start, count) over scattered pages. Every position that is not context holds NaN."""

    def __init__(self, target, geometry, rows):
        queries, group, key_dim, value_dim, pairing, rotary, norms, dtype = GEOMETRIES[geometry]
        shard = HeadShard(queries, group)
        self.rig = rig = Rig(target, dtype, StepLimits(8, 64, 64, CONTEXT), len(shard.kv))
        rope = RopeSpec(pairing, tuple(1e4 ** (-2 * i / pairing) for i in range(rotary // 2)), 1.1)
        spec = AttentionSpec(queries.stop, shard.kv.stop, key_dim, value_dim, key_dim**-0.5, rope)
        gains = [rig.random(key_dim) if norms else None for _ in range(2)]
        self.heads = Heads(spec, shard, rope_angles(rope, CONTEXT, "cpu"), 1e-3, *gains, norms)
        self.rows, self.width = rows, len(queries) * value_dim

        counts = [ceil_div(start + count, PAGE_TOKENS) for start, count in rows]
        shape = (len(shard.kv), sum(counts) * PAGE_TOKENS)
        self.pool = KvPages(*(torch.full((*shape, dim), torch.nan) for dim in (key_dim, value_dim)))
        for slot, pages in enumerate(torch.randperm(sum(counts), generator=rig.generator).split(counts)):
            rig.reference.state.page_table[slot, : len(pages)] = pages
            context = (pages[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()[: rows[slot][0]]
            for part in self.pool:
                part[:, context] = rig.random(len(part), len(context), part.shape[2], scale=1.5)
        self.widths = [len(queries) * key_dim, len(shard.kv) * key_dim, len(shard.kv) * value_dim]
        self.inputs = [rig.random(count, sum(self.widths)) for _, count in rows]

    def begin(self, slots, padding):
        state, first = self.rig.reference.state, 0
        for index, slot in enumerate(slots):
            start, count = self.rows[slot]
            state.lengths[slot] = start
            state.rows[index] = torch.tensor([slot, -1 if slot % 2 else start, count, 1, first, index])
            first += count
        state.row_count[0] = len(slots)
        self.rig.begin_step(StepShape(first + padding, first + padding))
        return torch.cat([*(self.inputs[slot] for slot in slots), torch.zeros(padding, sum(self.widths))])

    def run(self, slots, fused, separate=False, padding=2):
        rig, packed = self.rig, self.begin(slots, padding)
        qkv = Qkv(*(part.contiguous() if separate else part for part in rig.ours(packed).split(self.widths, dim=1)))
        pool, out = KvPages(*map(rig.ours, self.pool)), rig.poisoned(len(packed), self.width)
        tensors = {name: getattr(self.heads, name) for name in ("angles", "query_gain", "key_gain")}
        heads = replace(self.heads, **{name: t.to(rig.device) for name, t in tensors.items() if t is not None})
        rig.settle()
        if not fused:
            rig.cuda.prepare_qkv(qkv, heads, pool)
        rig.cuda.paged_attention(qkv, heads, pool, fused, out)
        assert not rig.buffers.view(Region.COUNTERS, torch.int32, 4096).any()
        return out[:-padding], pool

    def expected(self, slots):
        packed = self.begin(slots, 0)
        qkv, out = Qkv(*packed.split(self.widths, dim=1)), torch.empty(len(packed), self.width)
        pool = KvPages(*(part.clone() for part in self.pool))
        self.rig.reference.paged_attention(qkv, self.heads, pool, True, out)
        return out, pool

    def check(self, got, want):
        self.rig.assert_close(got[0], want[0], roundings=4)
        for ours, theirs in zip(got[1], want[1], strict=True):
            assert torch.equal(ours.isnan().cpu(), theirs.isnan())
            self.rig.assert_close(ours.nan_to_num(), theirs.nan_to_num())


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_decode_matches_reference_with_the_same_bits_fused_or_not_and_in_any_batch(target, geometry):
    case = Case(target, geometry, [(position, 1) for position in (0, 15, 16, 96, 383, 384, 1700)])
    everyone = range(7)
    fused = case.run(everyone, fused=True)
    case.check(fused, case.expected(everyone))
    assert torch.equal(case.run([6, 1], fused=False, separate=True)[0], fused[0][[6, 1]])
    assert torch.equal(case.run([5], fused=True, separate=True, padding=20)[0], fused[0][[5]])


@pytest.mark.parametrize("geometry", ["llama", "uneven-shard", "narrow-values-proportional-rope"])
def test_rows_of_several_tokens_match_reference(target, geometry):
    case = Case(target, geometry, [(0, 19), (1530, 9), (100, 1), (90, 7)])
    case.check(case.run(range(4), fused=False), case.expected(range(4)))


def test_begin_step_matches_reference(target):
    case = Case(target, "tiny-heads", [(0, 19), (1530, 9), (100, 1)])
    ours, theirs = case.rig.cuda.state, case.rig.reference.state
    theirs.history.random_(1000, generator=case.rig.generator)
    case.begin([2, 0, 1], padding=3)
    assert theirs.lengths[:3].tolist() == [19, 1539, 101]
    assert torch.equal(ours.words.cpu(), theirs.words)


@pytest.mark.gpu
def test_dense_attention_matches_reference(target):
    if target.emulated:
        pytest.skip("FlashAttention needs a GPU")
    rig = Rig(target)
    kv = KvPages(*(torch.full((2, 1024, 64), torch.nan) for _ in range(2)))
    starts, lengths, query_starts = [512, 16, 480, 0], [301, 450, 2], [0, 301, 371, 373]
    for part in kv:
        for start, length in zip(starts, lengths, strict=False):
            part[:, start : start + length] = rig.random(2, length, 64)
    queries, got, want = rig.random(373, 9, 64), rig.poisoned(373, 6, 64), torch.empty(373, 6, 64)

    def batch(device):
        tensors = (torch.tensor(values, dtype=torch.int32, device=device) for values in (query_starts, starts, lengths))
        return DenseBatch(slice(0, 373), *tensors, 301, 450, None)

    rig.cuda.dense_attention(rig.ours(queries)[:, 3:], KvPages(*map(rig.ours, kv)), batch(rig.device), 0.2, got)
    rig.reference.dense_attention(queries[:, 3:], kv, batch("cpu"), 0.2, want)
    rig.assert_close(got, want, roundings=4)


@pytest.mark.gpu
def test_the_last_page_of_a_pool_past_two_to_the_31_elements_works_like_the_first(target):
    if target.emulated:
        pytest.skip("needs a GPU's memory")
    case = Case(target, "llama", [(13, 1)])
    small, rig = case.run([0], fused=True)[0], case.rig
    pages = 2**31 // (2 * PAGE_TOKENS * 128) + 9
    huge = KvPages(*(torch.empty(2, pages * PAGE_TOKENS, 128, dtype=rig.dtype, device=rig.device) for _ in range(2)))
    for part, page in zip(huge, case.pool, strict=True):
        part[:, -PAGE_TOKENS:] = page
    rig.reference.state.page_table[0, 0] = pages - 1
    case.pool = huge
    for fused in (True, False):
        assert torch.equal(case.run([0], fused)[0], small)
