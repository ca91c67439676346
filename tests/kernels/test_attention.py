from dataclasses import dataclass, replace

import pytest
import torch

from oarlock.core.arithmetic import ceil_div
from oarlock.core.plan import PAGE_TOKENS, StepLimits
from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Heads, KvPages, Qkv
from oarlock.kernels.state import StepShape
from oarlock.models.blocks.attention import AttentionSpec, QueryGrowth
from oarlock.models.layers.rope import rope_angles
from oarlock.models.rope import RopeSpec
from oarlock.models.sharding import HeadShard
from tests.kernels.rig import Rig

CONTEXT = 2000


@dataclass
class Geometry:
    queries: range  # This rank's heads.
    group: int
    key_dim: int
    value_dim: int = 0
    pairing: int = 0
    rotary: int = 0
    norms: bool = False
    window: int | None = None
    softcap: float | None = None
    fp8: bool = False
    dtype: torch.dtype = torch.bfloat16
    norms_across: bool = False
    sinks: bool = False
    gated: bool = False
    growth: QueryGrowth | None = None
    kv_scales: tuple[float, float] = (1.0, 1.0)


GEOMETRIES = {
    "llama": Geometry(range(8), 4, 128),
    "uneven-shard": Geometry(range(5, 9), 3, 64, dtype=torch.float16, sinks=True, norms_across=True),
    "wide-group-partial-rope": Geometry(range(1, 12), 12, 80, pairing=32, norms=True, sinks=True, gated=True),
    "sinks-and-window": Geometry(range(8), 8, 64, window=128, sinks=True),
    "gated-256": Geometry(range(8), 8, 256, pairing=64, norms=True, gated=True),
    "narrow-values-proportional-rope": Geometry(range(2), 1, 192, 128, rotary=48, norms=True),
    "window-and-cap": Geometry(range(4), 2, 256, window=75, softcap=2.0, growth=QueryGrowth(0.3, 48), sinks=True),
    "long-window": Geometry(range(2), 2, 96, window=900),
    "largest-heads": Geometry(range(4), 4, 512, norms=True),
    "tiny-heads": Geometry(range(4), 2, 24),
    "fp8": Geometry(range(4), 2, 128, fp8=True),
    "fp8-odd": Geometry(range(2), 2, 80, fp8=True, dtype=torch.float16, kv_scales=(0.5, 3.0), gated=True),
}


class Case:
    """Rows of (start, count). Odd slots have scattered pages. Every position that is not context holds NaN."""

    def __init__(self, target, geometry, rows):
        shape = self.shape = GEOMETRIES[geometry]
        key_dim, value_dim, pairing = shape.key_dim, shape.value_dim or shape.key_dim, shape.pairing or shape.key_dim
        shard = HeadShard(shape.queries, shape.group)
        self.rig = rig = Rig(target, shape.dtype, StepLimits(8, 512, 64, CONTEXT))
        rope = RopeSpec(pairing, tuple(1e4 ** (-2 * i / pairing) for i in range((shape.rotary or pairing) // 2)), 1.1)
        spec = AttentionSpec(shape.queries.stop, shard.kv.stop, key_dim, value_dim, key_dim**-0.5, rope)
        spec = replace(spec, window=shape.window, softcap=shape.softcap, value_norm=shape.norms)
        gains = [rig.random(key_dim) if shape.norms else None for _ in range(2)]
        if shape.norms_across:  # `qkv` counts other ranks' heads as zeros, which makes these heads larger.
            gains = [rig.random(len(heads), key_dim, scale=0.6) for heads in (shape.queries, shard.kv)]
        sinks = rig.random(len(shape.queries), scale=3) + 3 if shape.sinks else None
        extras = sinks, shape.gated, shape.growth, shape.kv_scales
        self.heads = Heads(spec, shard, rope_angles(rope, CONTEXT, "cpu"), 1e-3, *gains, *extras)
        self.rows, self.width = rows, len(shape.queries) * value_dim
        rig.cuda.ops.reserve_attention(self.heads)

        counts = [ceil_div(start + count, PAGE_TOKENS) for start, count in rows]
        pool = [torch.full((len(shard.kv), sum(counts) * PAGE_TOKENS, dim), torch.nan) for dim in (key_dim, value_dim)]
        for slot, pages in enumerate(torch.arange(sum(counts)).split(counts)):
            pages = pages[torch.randperm(len(pages), generator=rig.generator)] if slot % 2 else pages
            rig.reference.state.page_tables[0, slot, : len(pages)] = pages
            context = (pages[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten()[: rows[slot][0]]
            for part in pool:
                part[:, context] = rig.random(len(part), len(context), part.shape[2], scale=1.5)
        pool = [part.unflatten(1, (-1, PAGE_TOKENS)) for part in pool]
        if shape.window:  # Such models keep a page's heads together.
            pool = [part.transpose(0, 1).contiguous().transpose(0, 1) for part in pool]
        pool = [part.to(torch.float8_e4m3fn if shape.fp8 else part.dtype) for part in pool]
        self.pool = KvPages(*pool, rig.reference.state.page_tables[0])
        query_width = len(shape.queries) * (key_dim + shape.gated * value_dim)
        self.widths = [query_width, len(shard.kv) * key_dim, len(shard.kv) * value_dim]
        self.inputs = [rig.random(count, sum(self.widths)) for _, count in rows]

    def begin(self, slots, padding, decoding=False):
        state, first = self.rig.reference.state, 0
        for index, slot in enumerate(slots):
            start, count = self.rows[slot]
            state.lengths[slot] = start
            state.segments[index] = torch.tensor([slot, -1 if slot % 2 else start, count, 1, first, index, 0])
            first += count
        state.segment_count[0] = len(slots)
        step = StepShape(first + padding, decoding)
        self.rig.begin_step(step)
        return step, torch.cat([*(self.inputs[slot] for slot in slots), torch.zeros(padding, sum(self.widths))])

    def qkv(self, ops, queries, keys, values, appends=True):
        squares = None
        if self.shape.norms_across:
            squares = torch.full((len(queries), 2), torch.nan, device=queries.device)
            ops.mean_squares(queries, keys, (2 * self.widths[0], 3 * self.widths[1]), squares)
        return Qkv(queries, keys, values, squares) if appends else Qkv(queries, mean_squares=squares)

    def run(self, slots, decoding, separate=False, padding=2, shared_pool=None, inverse_perm=None):
        rig, (step, packed) = self.rig, self.begin(slots, padding, decoding)
        qkv = [part.contiguous() if separate else part for part in rig.ours(packed).split(self.widths, dim=1)]
        parts = (part.to(rig.device, copy=True) if self.shape.fp8 else rig.ours(part) for part in self.pool[:2])
        pool = KvPages(*parts, rig.cuda.state.page_tables[0])
        tensors = {name: getattr(self.heads, name) for name in ("angles", "query_gain", "key_gain", "sinks")}
        heads = replace(self.heads, **{name: t.to(rig.device) for name, t in tensors.items() if t is not None})
        out = rig.poisoned(len(packed), self.width)
        rig.settle()
        qkv = self.qkv(rig.cuda.ops, *map(rig.fresh, qkv), appends=not shared_pool)
        rig.cuda.ops.attend(qkv, heads, shared_pool or pool, step, inverse_perm, out)
        assert not rig.buffers.view(Region.COUNTERS, torch.uint8, rig.buffers.size(Region.COUNTERS)).any()
        return out[:-padding], pool

    def check(self, slots, got):
        step, packed = self.begin(slots, 0)
        want, pool = torch.empty(len(packed), self.width), KvPages(*(part.clone() for part in self.pool))
        qkv = self.qkv(self.rig.reference.ops, *packed.split(self.widths, dim=1))
        self.rig.reference.ops.attend(qkv, self.heads, pool, step, None, want)
        for ours, theirs in zip(got[1][:2], pool[:2], strict=True):
            written = ~theirs.float().isnan().any(-1)
            assert not ours.cpu().float()[~written].nan_to_num().any()
            roundings = 0.13 / torch.finfo(self.rig.dtype).eps if self.shape.fp8 else 2
            self.rig.assert_close(ours.cpu().float()[written], theirs.float()[written], roundings)
        if self.shape.fp8:  # A value near a tie may have been rounded the other way.
            queries = qkv._replace(keys=None, values=None)
            self.rig.reference.ops.attend(
                queries, self.heads, KvPages(*(part.cpu() for part in got[1])), step, None, want
            )
        self.rig.assert_close(got[0], want, roundings=4)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.covers("decode_attention", "prepare_qkv", "mean_squares", geometry="uneven-shard")
@pytest.mark.covers("decode_attention", geometry="fp8-odd")
@pytest.mark.covers("decode_attention", geometry="window-and-cap", target="emulated-portable")
def test_decode_matches_reference_with_the_same_bits_fused_or_not_and_in_any_batch(target, geometry):
    case = Case(target, geometry, [(position, 1) for position in (0, 15, 16, 96, 383, 384, 1700)])
    fused = case.run(range(7), decoding=True)
    case.check(range(7), fused)
    assert torch.equal(case.run([6, 1], decoding=False, separate=True)[0], fused[0][[6, 1]])
    assert torch.equal(case.run([5], decoding=True, separate=True, padding=20)[0], fused[0][[5]])
    assert torch.equal(case.run([3, 4], decoding=True, shared_pool=fused[1])[0], fused[0][[3, 4]])


@pytest.mark.parametrize("geometry", ["llama", "uneven-shard", "window-and-cap"])
@pytest.mark.covers("decode_attention", geometry="llama")
def test_short_rows_match_reference_and_can_be_written_in_any_order(target, geometry):
    case = Case(target, geometry, [(0, 13), (1530, 9), (100, 1), (90, 7)])
    plain = case.run(range(4), decoding=False)
    case.check(range(4), plain)
    inverse_perm = torch.randperm(case.width, generator=case.rig.generator).int().to(case.rig.device)
    assert torch.equal(case.run(range(4), decoding=False, inverse_perm=inverse_perm)[0][:, inverse_perm], plain[0])


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.covers("prefill_attention", geometry="wide-group-partial-rope")
@pytest.mark.covers("prefill_attention", geometry="window-and-cap", target="emulated-portable")
def test_prefill_matches_reference_over_consecutive_and_scattered_pages(target, geometry):
    rows = [(0, 150), (203, 70), (100, 1), (0, 2), (130, 3)] + [(1000, 250)] * (not target.emulated)
    case = Case(target, geometry, rows)
    case.check(range(len(rows)), case.run(range(len(rows)), decoding=False))


@pytest.mark.covers("begin_step")
def test_begin_step_matches_reference(target):
    case = Case(target, "tiny-heads", [(0, 19), (1530, 9), (100, 1)])
    ours, theirs = case.rig.cuda.state, case.rig.reference.state
    for part in (theirs.history, theirs.slots):
        part.random_(1000, generator=case.rig.generator)
    case.begin([2, 0, 1], padding=3)
    assert theirs.lengths[:3].tolist() == [19, 1539, 101]
    assert torch.equal(ours.words.cpu(), theirs.words)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 40])
def test_the_last_pages_of_a_pool_past_two_to_the_31_elements_work_like_the_first(target, count):
    if target.emulated:
        pytest.skip("needs a GPU's memory")
    case = Case(target, "llama", [(13, count)])
    small, rig = case.run([0], decoding=count == 1)[0], case.rig
    pages, used = 2**31 // (2 * PAGE_TOKENS * 128) + 9, case.pool.keys.shape[1]
    huge = [torch.empty(2, pages, PAGE_TOKENS, 128, dtype=rig.dtype, device=rig.device) for _ in range(2)]
    for part, last in zip(huge, case.pool[:2], strict=True):
        part[:, -used:] = last
    rig.reference.state.page_tables[0, 0] += pages - used
    case.pool = KvPages(*huge, case.pool.table)
    assert torch.equal(case.run([0], decoding=count == 1)[0], small)
