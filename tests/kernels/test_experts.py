from dataclasses import replace

import pytest
import torch

from oarlock.core.arithmetic import round_up
from oarlock.core.plan import StepLimits
from oarlock.kernels.buffers import Region
from oarlock.kernels.cuda.matmul import experts as launches
from oarlock.kernels.cuda.matmul.gemm_tiling import GemmTiling
from oarlock.kernels.operands import Activations, Clamp, ExpertCall, Experts, Matmul, Routing
from oarlock.kernels.state import SLOT_INDEX, StepShape
from oarlock.models.blocks.experts import distinct_experts
from oarlock.models.layers.loader import make_norm
from tests.kernels.rig import Rig
from tests.kernels.test_matmul import DTYPES, VECTOR, every_format, make_weight, packed, weights
from tests.runner.harness import LocalRank
from tests.support.checkpoints import moe_answers, moe_checkpoint
from tests.support.logprobs import assert_close_to
from tests.test_checkpoints import score

LIMITS = StepLimits(8, 2048, 64, 256)
QWEN = Routing(7, 2, "softmax", renormalize=True)
EMULATED_FORMATS = {
    *((form, "bf16") for form in ("bf16", "int4", "int4-act-order", "fp8-block", "nvfp4")),
    ("cut-g384", "fp16"),
}


@pytest.fixture(autouse=True)
def emulate_portable_kernels_only_by_format(request, target):
    if target.emulated and target.portable and "dtype" not in request.fixturenames:
        pytest.skip("only their copies differ")


class Block:
    """The same experts for the kernels and for the reference."""

    def __init__(self, rig, form="bf16", routing=QWEN, hidden=72, width=24, held=None, shared=0, **options):
        self.rig, self.hidden = rig, hidden
        held = range(routing.experts) if held is None else held
        count, orders = len(held) + shared, None
        pairs = []
        for rows, columns in ((2 * width, hidden), (round_up(hidden, 16), width)):
            weight = make_weight(rig, form.removesuffix("-act-order"), count * rows, columns)
            pairs.append(packed(rig, replace(weight, activations=None) if "fp8" in form else weight, 0))
        if form.endswith("-act-order"):
            orders = torch.rand(count, hidden, generator=rig.generator).argsort().int()
        gate_up, down = pairs
        self.theirs = Experts(
            routing, held, shared, gate_up[1], down[1], **{"activation": "silu"} | options, orders=orders
        )
        on_device = replace(routing, bias=self.moved(routing.bias), expert_scales=self.moved(routing.expert_scales))
        self.ours = replace(self.theirs, routing=on_device, gate_up=gate_up[0], down=down[0], orders=self.moved(orders))
        rig.cuda.ops.reserve_experts(self.ours, hidden)

    def moved(self, tensor):
        return None if tensor is None else tensor.to(self.rig.device)

    def logits(self, tokens):
        return 2 * torch.randn(tokens, self.ours.routing.experts + 1, generator=self.rig.generator)

    def check(self, logits, padding=(), addend=False, gated=False, scale=1.0):
        """Padding rows hold NaN. The last logit is the shared experts' gate."""
        rig, tokens = self.rig, len(logits)
        x, extra, logits = rig.random(tokens, self.hidden) * scale, rig.random(tokens, self.hidden), logits.clone()
        set_padding(rig, padding)
        for values in (x, extra, logits):
            values[list(padding)] = torch.nan

        def call(experts, x, logits, extra):
            return ExpertCall(
                Activations(x), logits, experts, extra if addend else None, logits[:, -1:] if gated else None
            )

        got, want = rig.poisoned(tokens + 1, self.hidden), torch.empty(tokens, self.hidden)
        rig.cuda.ops.experts(call(self.ours, rig.ours(x), rig.fresh(self.moved(logits)), rig.ours(extra)), got[:-1])
        rig.reference.ops.experts(call(self.theirs, x, logits, extra), want)
        rig.assert_close(got[:-1], want, roundings=3)  # Exactly, in a row of zeros.
        assert got[-1].isnan().all()
        return want


def set_padding(rig, rows):
    for state in (rig.cuda.state, rig.reference.state):
        state.tokens[:, SLOT_INDEX] = 0
        state.tokens[list(rows), SLOT_INDEX] = -1
    rig.settle()


@every_format
@pytest.mark.covers("small_gemm", "combine_experts", "pick_experts", "gemm", form="int4", dtype="bf16")
@pytest.mark.covers("sort_pairs", "gather_pairs", form="int4-act-order", dtype="bf16", target="emulated-portable")
def test_experts_match_reference_in_every_format(target, form, dtype):
    if form == "corrected":
        pytest.skip("experts have no decode copy")
    if target.emulated and (form, dtype) not in EMULATED_FORMATS:
        pytest.skip("it differs from an emulated format only in its decoder")
    block = Block(Rig(target, DTYPES[dtype], LIMITS), form, hidden=264, width=136)
    for tokens in (1, 13, 150) if target.emulated else (1, 2, 7, 13, 32, 40, 150, 1000):
        block.check(block.logits(tokens))


def routings(generator):
    def bias(count, mean):
        return mean + 0.1 * torch.randn(count, generator=generator)

    return {
        "plain": Routing(60, 4, "softmax", False),
        "scaled": Routing(33, 3, "softmax", True, expert_scales=bias(33, 1)),
        "v2": Routing(160, 6, "softmax", False, 16.0, groups=8, top_groups=3),
        "v3": Routing(256, 8, "sigmoid", True, 2.5, groups=8, top_groups=4, group_top=2, bias=bias(256, 64)),
        "biased-softmax": Routing(12, 5, "softmax", True, 1.5, groups=3, top_groups=2, group_top=2, bias=bias(12, -1)),
        "all": Routing(3, 3, "sigmoid", False),
        "next": Routing(512, 10, "softmax", True),
    }


@pytest.mark.parametrize("name", routings(None))
@pytest.mark.covers("small_gemm", "pick_experts", name="v3")
def test_routing_matches_reference(target, name):
    rig = Rig(target, limits=LIMITS)
    block = Block(rig, routing=routings(rig.generator)[name], hidden=16, width=8, shared=1)
    for tokens in (3, 35) if target.emulated else (1, 3, 32, 35, 2048):
        logits = block.logits(tokens)
        logits[0] = 0.5  # Every expert ties.
        block.check(logits, gated=True, addend=True)


@pytest.mark.parametrize("tokens", [1, 8, 32, 50, 300])
@pytest.mark.covers("small_gemm", tokens=32)
@pytest.mark.covers("gemm", tokens=300)
def test_padding_and_experts_held_elsewhere_add_exactly_nothing(target, tokens):
    block = Block(Rig(target, limits=LIMITS), held=range(2, 5), activation="gelu_tanh")
    assert not block.check(block.logits(tokens), padding=range(tokens), addend=True).any()
    logits = block.logits(tokens)
    logits[:, 2:5] -= 100
    assert not block.check(logits).any()
    logits[:, 3] += 200  # All tokens take one expert, and its neighbours have none.
    assert block.check(logits).any(1).all()
    block.check(block.logits(tokens), padding=range(1, tokens, 3))


@pytest.mark.parametrize("tokens", [1, 20, 45, 200])
@pytest.mark.covers("small_gemm", tokens=1)
def test_clamped_experts_match_reference(target, tokens):
    block = Block(Rig(target, limits=LIMITS), "mxfp4", hidden=160, width=96, shared=2, clamp=Clamp(1.5, 1.702))
    block.check(block.logits(tokens), scale=2)


@pytest.mark.parametrize(
    ("form", "tiling"), [("bf16", (2, 2, 1)), ("bf16", (2, 4, 2)), ("int4", (3, 2, 1)), ("int4", (2, 3, 2))], ids=str
)
def test_groups_of_every_size_match_reference(target, form, tiling, monkeypatch):
    if target.portable:
        pytest.skip("gemm is for sm_90")
    monkeypatch.setattr(launches, "wide_tiling", lambda *_: GemmTiling(*tiling, 1))
    block = Block(Rig(target, limits=LIMITS), form, Routing(7, 1, "softmax", False), hidden=328, width=200)
    picks = torch.arange(7).repeat_interleave(torch.tensor([1, 64, 0, 65, 129, 193, 257]))
    block.check(4 * torch.eye(8)[picks[torch.randperm(len(picks), generator=block.rig.generator)]])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "experts", "hidden", "width"), [("fp8-block", 256, 1024, 256), ("mxfp4", 8, 2880, 2880)]
)
def test_real_sizes_match_reference(target, form, experts, hidden, width):
    if target.emulated:
        pytest.skip("too slow to emulate")
    routing = Routing(experts, min(8, experts // 2), "softmax", True)
    block = Block(Rig(target, limits=LIMITS), form, routing, hidden, width, shared=1)
    for tokens in (1, 32, 128, 1024 if experts > 8 else 200):
        block.check(block.logits(tokens), gated=True)


@pytest.mark.parametrize("form", ["int4", "fp8-block", "int4-act-order"])
@pytest.mark.covers("small_gemm", "combine_experts", form="int4")
def test_a_layer_with_deferred_norms_gives_a_row_the_same_bits_in_any_batch(target, form):
    rig, hidden = Rig(target, limits=LIMITS), 184
    block = Block(rig, form, hidden=hidden, width=136, shared=1)
    before, after = weights(rig, "bf16", 32, hidden, 64), weights(rig, "bf16", 32, 48, hidden)
    x, residual, logits, gains = rig.random(32, 64), rig.random(32, hidden), block.logits(32), rig.random(2, hidden)
    set_padding(rig, ())

    def layer(ops, side, experts, x, residual, logits):
        first, second = (make_norm(gain.to(x.device), 1e-5) for gain in gains)
        normed, out = torch.empty_like(residual), residual.new_empty(len(x), 48)
        x = ops.matmul_add_norm(Activations(x), Matmul(before[side], VECTOR), residual, first, normed)
        x = ops.experts_add_norm(ExpertCall(x, logits, experts, None, logits[:, -1:]), residual, second, normed)
        ops.matmul(x, Matmul(after[side], VECTOR), out)
        return out

    def run(rows):
        return layer(
            rig.cuda.ops, 0, block.ours, rig.ours(x[rows]), rig.ours(residual[rows]), block.moved(logits[rows])
        )

    got = run(slice(None))
    for rows in (slice(5, 6), slice(20, 27), slice(3, 18)):
        assert torch.equal(run(rows), got[rows])
    rig.assert_close(got, layer(rig.reference.ops, 1, block.theirs, x, residual.clone(), logits), roundings=4)


def test_many_tokens_go_through_the_norm(target):
    rig = Rig(target, limits=LIMITS)
    block = Block(rig)
    rig.buffers.reserve(Region.DELTA, rig.dtype, 40, 72)
    x, residual, gain, logits = rig.random(40, 72), rig.random(40, 72), rig.random(72), block.logits(40)
    got, want = rig.poisoned(40, 72), torch.empty(40, 72)
    call = ExpertCall(Activations(rig.ours(x)), block.moved(logits), block.ours)
    rig.cuda.ops.experts_add_norm(call, rig.ours(residual), make_norm(block.moved(gain), 1e-5), got)
    rig.reference.ops.experts_add_norm(
        ExpertCall(Activations(x), logits, block.theirs), residual, make_norm(gain, 1e-5), want
    )
    rig.assert_close(got, want, roundings=3)


@pytest.mark.parametrize("tokens", [1, 16, 40])
@pytest.mark.covers("small_gemm", tokens=16)
def test_an_empty_step_can_read_as_many_experts_as_a_real_one(target, tokens):
    rig = Rig(target, limits=LIMITS)
    block, state = Block(rig, routing=Routing(64, 2, "softmax", True), hidden=16, width=8), rig.cuda.state

    def reads(logits, padding):
        rig.cuda.ops.begin_step(StepShape(tokens, decoding=True))
        state.expert_reads.zero_()
        block.check(logits, padding)
        return state.expert_reads.view(torch.int64).tolist()

    logits = block.logits(tokens)
    assert reads(logits, ()) == [len(logits[:, :-1].topk(2).indices.unique()), 1]
    assert reads(logits, range(tokens)) == [0, 1]
    state.spread_padding[0] = 1
    assert reads(logits, range(tokens))[0] == pytest.approx(distinct_experts(64, 2, tokens), rel=0.2)


@pytest.mark.parametrize("tokens", [3, 35])
@pytest.mark.parametrize("name", ["plain", "v3"])
def test_logits_that_are_not_finite_harm_no_other_token(target, name, tokens):
    rig = Rig(target, limits=LIMITS)
    block = Block(rig, routing=routings(rig.generator)[name], hidden=16, width=8, shared=1)
    x, logits, got = rig.ours(rig.random(tokens, 16)), block.moved(block.logits(tokens)), rig.poisoned(4, tokens, 16)
    for out, value in zip(got, (0, torch.nan, -torch.nan, -torch.inf), strict=True):
        logits[1] = value
        rig.cuda.ops.experts(ExpertCall(Activations(x), logits, block.ours), out)
    assert got[1:3, 1].isnan().all() and (got[:, ::2] == got[0, ::2]).all()


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "gemma4-moe-bf16"])
def test_a_checkpoint_gives_its_expected_logits_in_the_emulator(target, name):
    if not target.emulated:
        pytest.skip("tests/test_mixtures.py covers the GPU")
    expected = moe_answers(name)
    ids, want = expected["input_ids"].tolist(), expected["logits"].log_softmax(-1)
    for step_tokens in (32, 128):
        rank = LocalRank(moe_checkpoint(name), target, step_tokens=step_tokens, max_streams=2, speculation="off")
        assert_close_to(score(rank, ids), want[range(len(ids) - 1), ids[1:]], exact=False)
