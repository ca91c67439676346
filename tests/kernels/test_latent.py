from dataclasses import dataclass, replace

import pytest
import torch

from oarlock.core.arithmetic import ceil_div
from oarlock.core.plan import PAGE_TOKENS, StepLimits
from oarlock.kernels.operands import KvPages, LatentHeads, LoraPool, Matmul, MatmulKernel
from oarlock.kernels.state import SLOT, Purpose, StepShape
from oarlock.models.blocks.latent import LatentAttentionSpec
from oarlock.models.layers.rope import rope_angles
from oarlock.models.rope import RopeSpec
from oarlock.weights.formats.dense import DenseWeight
from tests.kernels.rig import Rig

CONTEXT, SLOTS = 2000, 48


@dataclass
class Geometry:
    heads: int
    query_rank: int | None
    latent: int
    nope: int
    rope: int
    value: int
    fp8: bool = False
    dtype: torch.dtype = torch.bfloat16


GEOMETRIES = {
    "glm": Geometry(20, 768, 512, 192, 64, 256),
    "deepseek": Geometry(16, 1536, 512, 128, 64, 128),
    "deepseek-fp8": Geometry(16, None, 512, 128, 64, 128, fp8=True),
    "two-packs": Geometry(27, 40, 72, 24, 8, 40, dtype=torch.float16),
    "tiny": Geometry(3, None, 136, 40, 32, 72),
    "tiny-fp8": Geometry(2, 64, 144, 32, 48, 32, fp8=True),
}


class Case:
    """Rows of (start, count), in scattered pages. Every position that is not context holds NaN."""

    def __init__(self, target, geometry, rows, room=CONTEXT, adapted=()):
        shape = self.shape = GEOMETRIES[geometry]
        self.rig = rig = Rig(target, shape.dtype, StepLimits(SLOTS, 512, 64, CONTEXT))
        rope = RopeSpec(shape.rope, tuple(1e4 ** (-2 * i / shape.rope) for i in range(shape.rope // 2)), 1.1)
        scale = 1.6 * (shape.nope + shape.rope) ** -0.5  # As YaRN raises it.
        spec = LatentAttentionSpec(shape.heads, shape.query_rank, shape.latent, shape.nope, shape.value, scale, rope)
        gains = [1 + rig.random(width, scale=0.2) for width in (shape.latent, shape.query_rank) if width]
        self.heads = LatentHeads(spec, shape.heads, rope_angles(rope, CONTEXT, "cpu"), *gains)
        self.weight = rig.random(shape.heads * (shape.nope + shape.value), shape.latent, scale=shape.latent**-0.5)
        self.lora = None
        if adapted:
            lora_a, lora_b = rig.random(2, 16, shape.latent, scale=0.05), rig.random(len(self.weight), 2, 16, scale=0.3)
            self.lora = LoraPool(lora_a, lora_b, torch.tensor([16, 16], dtype=torch.int32))
        rig.cuda.ops.reserve_latent(self.heads, room)

        state, counts = rig.reference.state, [ceil_div(start + count, PAGE_TOKENS) for start, count in rows]
        adapters = state.slots[:, SLOT.fields["adapter"][1] // 4].fill_(-1)
        adapters[list(adapted)] = 1
        pool = [torch.full((1, sum(counts) + 2, PAGE_TOKENS, dim), torch.nan) for dim in (shape.rope, shape.latent)]
        for slot, pages in enumerate(torch.randperm(sum(counts), generator=rig.generator).split(counts)):
            state.page_tables[0, slot, : len(pages)] = pages
            context = torch.arange(rows[slot][0])
            for part in pool:
                part[0, pages[context // PAGE_TOKENS], context % PAGE_TOKENS] = rig.random(len(context), part.shape[3])
        state.page_tables[0, -1, :2] = torch.arange(2) + sum(counts)
        state.spare_rows[0] = SLOTS * state.table_width * PAGE_TOKENS
        self.pool = [part.to(torch.float8_e4m3fn if shape.fp8 else part.dtype) for part in pool]
        self.rows, self.widths = (
            rows,
            [(shape.query_rank or 0) + shape.latent + shape.rope, shape.heads * (shape.nope + shape.rope)],
        )
        self.inputs = [rig.random(count, sum(self.widths)) for _, count in rows]

    def run(self, slots, padding=0, decoding=False, drafts=0):
        """Checks the step against the reference, and returns its output."""
        rig, shape, state, first = self.rig, self.shape, self.rig.reference.state, 0
        for index, slot in enumerate(slots):
            start, count = self.rows[slot]
            state.segments[index, :7] = torch.tensor([slot, start, count, 1, first, index, drafts])
            first += count
        state.segment_count[0] = len(slots)
        step = StepShape(first + padding, decoding, bool(self.lora), Purpose.VERIFY if drafts else Purpose.PLAIN)
        rig.begin_step(step)
        packed = torch.cat([*(self.inputs[slot] for slot in slots), torch.zeros(padding, sum(self.widths))])

        tensors = {name: getattr(self.heads, name) for name in ("angles", "latent_gain", "query_gain")}
        heads = replace(self.heads, **{name: t.to(rig.device) for name, t in tensors.items() if t is not None})
        pool = [part.to(rig.device, part.dtype if shape.fp8 else rig.dtype, copy=True) for part in self.pool]
        lora = self.lora and LoraPool(*map(rig.ours, self.lora[:2]), self.lora.ranks.to(rig.device))
        matrix = rig.cuda.ops.pack(DenseWeight(rig.ours(self.weight)), None, tokens=0)
        normed, out = (
            shape.query_rank and rig.poisoned(len(packed), shape.query_rank),
            rig.poisoned(len(packed), shape.heads * shape.value),
        )
        rig.settle()
        compressed, queries = rig.ours(packed).split(self.widths, dim=1)
        pages = KvPages(*pool, rig.cuda.state.page_tables[0])
        rig.cuda.ops.append_latent(compressed, heads, pages, normed)
        rig.cuda.ops.attend_latent(queries, heads, Matmul(matrix, MatmulKernel.GEMM, lora), pages, step, out)

        (compressed, queries), reference = packed.split(self.widths, dim=1), rig.reference.ops
        pages, want = KvPages(*(part.clone() for part in self.pool), state.page_tables[0]), torch.zeros(out.shape)
        want_normed = shape.query_rank and torch.empty(normed.shape)
        reference.append_latent(compressed, self.heads, pages, want_normed)
        if shape.query_rank:
            rig.assert_close(normed, want_normed)
        for ours, theirs in zip(pool, (pages.keys, pages.values), strict=True):
            written = ~theirs.float().isnan().any(-1)
            assert ours.cpu().float()[~written].isnan().all()
            rig.assert_close(
                ours.cpu().float()[written],
                theirs.float()[written],
                0.13 / torch.finfo(rig.dtype).eps if shape.fp8 else 2,
            )
        pages = KvPages(*(part.cpu() for part in pool), pages.table)  # A value near a tie may have gone the other way.
        matrix = reference.pack(DenseWeight(self.weight), None, tokens=0)
        reference.attend_latent(queries, self.heads, Matmul(matrix, MatmulKernel.GEMM, self.lora), pages, step, want)
        rig.assert_close(out[:first], want[:first], roundings=4)
        return out[:first]


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.covers(
    "plan_latent", "append_latent", "project_heads", "latent_attention", "merge_latent", geometry="tiny-fp8"
)
@pytest.mark.covers("latent_attention", geometry="two-packs", target="emulated-portable")
def test_decode_matches_reference_with_the_same_bits_in_any_batch(target, geometry):
    case = Case(
        target, geometry, [(position, 1) for position in (0, 15, 16, 32, 383, 700 if target.emulated else 1999)]
    )
    together = case.run(range(6), padding=2, decoding=True)
    assert torch.equal(case.run([5], decoding=True), together[[5]])
    assert torch.equal(case.run([4, 1], padding=30), together[[4, 1]])


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.covers("expand_latents", geometry="tiny")
@pytest.mark.covers("expand_latents", geometry="tiny-fp8", target="emulated-portable")
def test_chunks_after_cached_prefixes_match_one_pass(target, geometry):
    """The long ones are expanded, and the rest absorbed. The reference does neither in parts."""
    rows = [(0, 64), (203, 70), (100, 1), (0, 2), (130, 35)] + [(1000, 250)] * (not target.emulated)
    Case(target, geometry, rows).run(range(len(rows)), padding=3)


@pytest.mark.parametrize("geometry", ["tiny", "glm"])
def test_a_chunk_whose_context_has_no_room_is_absorbed(target, geometry):
    case = Case(target, geometry, [(600, 64), (700, 64)], room=16)
    case.run([0, 1])


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_a_large_batch_of_decodes_matches_reference(target, geometry):
    Case(target, geometry, [(7 * slot**2 % 300, 1) for slot in range(40)] + [(1900, 1)]).run(
        range(41), 7, decoding=True
    )


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.covers("latent_attention", geometry="tiny-fp8")
def test_an_alternate_sees_its_own_latent_and_not_the_draft_tokens(target, geometry):
    Case(target, geometry, [(14, 5), (95, 5)]).run([0, 1], drafts=2)


@pytest.mark.parametrize("geometry", ["tiny", "glm"])
@pytest.mark.covers("adapt_heads", geometry="tiny")
def test_an_adapter_of_the_expansion_applies_to_its_own_tokens(target, geometry):
    case = Case(target, geometry, [(5, 64), (40, 1), (9, 1), (0, 64)], adapted=[0, 1])
    case.run([1, 2], decoding=True)
    case.run(range(4))
