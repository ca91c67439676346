from dataclasses import replace
from typing import get_args

import pytest
import torch

from oarlock.core.arithmetic import round_up
from oarlock.core.settings import RandomFormat
from oarlock.kernels.buffers import Region
from oarlock.kernels.cuda.matmul import launch as products
from oarlock.kernels.cuda.matmul.gemm_tiling import TILES, GemmTiling
from oarlock.kernels.operands import Activations, LoraPool, Matmul, MatmulKernel
from oarlock.kernels.state import ADAPTER, ID, StepShape
from oarlock.models.layers.loader import make_norm
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.formats.decode_copies import make_copy
from oarlock.weights.formats.quantized import Code, Fp8Activations, QuantizedWeight
from oarlock.weights.sources.random_weights import RECIPES, Draws
from tests.kernels.rig import CPU, Rig

VECTOR, MATRIX, LIBRARY, FP8, MATRIX_FP8 = MatmulKernel
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
QUANTIZED = [name for name in get_args(RandomFormat) if name != "bf16"]
ODD = ["cut-g32", "cut-g384", "cut-int8", "corrected"]
every_format = pytest.mark.parametrize(
    ("form", "dtype"),
    [(form, "bf16") for form in ["bf16", *QUANTIZED, *ODD]]
    + [
        (form, "fp16")
        for form in ["bf16", "int4", "affine8", "fp8-block", "fp8-e5m2", "nvfp4", "cut-g384", "corrected"]
    ],
)
main_formats = pytest.mark.parametrize("form", ["bf16", "int4"])
exact_kernels = pytest.mark.parametrize("kernel", [VECTOR, MATRIX, LIBRARY])


def make_weight(rig, form, rows, columns):
    if form == "corrected":
        return make_copy(rig.random(rows, columns, scale=columns**-0.5), "fp8+int4")
    if not form.startswith("cut"):
        draws, recipe = Draws(rig.generator, CPU, rig.dtype), RECIPES[form]
        part = Part(form, (rows, columns), range(rows), range(columns))
        return draws.quantized(recipe, part, order_seed=0) if recipe else draws.dense(part, gain=1)
    code, group, column_offset = {"cut-g32": (Code.UINT4, 32, 24), "cut-g384": (Code.UINT4, 384, 200)}.get(
        form, (Code.UINT8, 64, 8)
    )
    groups, levels, random = (rows, -(-(column_offset + columns) // group)), 2**code.bits, {"generator": rig.generator}
    codes = torch.randint(256, (rows, -(-(column_offset + columns) * code.bits // 8)), dtype=torch.uint8, **random)
    zeros = torch.randint(levels, groups, dtype=torch.uint8, **random)
    return QuantizedWeight(
        code, codes, columns, rig.random(*groups, scale=columns**-0.5 * 3 / levels), group, column_offset, zeros
    )


def moved(weight, device):
    if hasattr(weight, "base"):
        return replace(weight, base=moved(weight.base, device), correction=moved(weight.correction, device))
    weight = weight.map_rows(lambda part: part.to(device))
    return weight if getattr(weight, "order", None) is None else replace(weight, order=weight.order.to(device))


def packed(rig, weight, tokens, bias=True):
    """The same matrix for the kernels and for the reference."""
    offsets = rig.random(weight.shape[0]) if bias else None
    ours = rig.cuda.ops.pack(moved(weight, rig.device), rig.ours(offsets) if bias else None, tokens)
    rig.settle()
    return ours, rig.reference.ops.pack(weight, offsets, tokens)


def weights(rig, form, tokens, rows, columns, bias=True):
    return packed(rig, make_weight(rig, form, rows, columns), tokens, bias)


def padded_input(rig, tokens, columns):
    return torch.nn.functional.pad(rig.random(tokens, columns), (0, -columns % 8))


def skip_unless_usable(rig, kernel, target):
    if kernel not in rig.cuda.ops.kernels:
        pytest.skip("the matrix kernel is for sm_90")
    if kernel is LIBRARY and target.portable and target.emulated:
        pytest.skip("the same code as with Hopper's instructions")


CASES = {
    VECTOR: [(1, 1, 8), (3, 250, 1100), (8, 40, 4200), (13, 333, 576), (31, 600, 1288), (52, 24, 72)],
    MATRIX: [(33, 5, 8), (70, 250, 1100), (129, 530, 264), (40, 64, 3000)],
    LIBRARY: [(33, 250, 1100), (50, 17, 8)],
}


@every_format
@exact_kernels
@pytest.mark.covers("gemv", "small_gemm", "split_k_reduce", form="int4", dtype="bf16", kernel=VECTOR)
@pytest.mark.covers("gemv", "small_gemm", form="cut-g384", dtype="fp16", kernel=VECTOR)
@pytest.mark.covers("gemv", "small_gemm", form="fp8-block", dtype="bf16", kernel=VECTOR, target="emulated-portable")
@pytest.mark.covers("gemm", form="bf16", dtype="bf16", kernel=MATRIX)
@pytest.mark.covers("gemm", "reorder_columns", form="int4-act-order", dtype="bf16", kernel=MATRIX)
@pytest.mark.covers("unpack_weights", form="nvfp4", dtype="bf16", kernel=LIBRARY)
def test_product_matches_reference(target, form, dtype, kernel):
    rig = Rig(target, DTYPES[dtype])
    skip_unless_usable(rig, kernel, target)
    # Each case is another variant for the emulator to compile.
    few = target.emulated and form not in ("bf16", "int4")
    for tokens, rows, columns in CASES[kernel][1:4:2] if few else CASES[kernel]:
        ours, theirs = weights(rig, form, tokens, rows, columns, bias=tokens != 13)
        x, want = padded_input(rig, tokens, columns), torch.empty(tokens, rows)
        got = rig.poisoned(tokens + 1, round_up(rows, 8) + 8)
        rig.cuda.ops.matmul(Activations(rig.ours(x)), Matmul(ours, kernel), got[:-1, :rows])
        rig.reference.ops.matmul(Activations(x), Matmul(theirs, kernel), want)
        rig.assert_close(got[:-1, :rows], want, scale=want.abs().max())
        assert got[-1].isnan().all() and got[:, -8:].isnan().all()


@pytest.mark.parametrize(
    ("form", "kernel"), [("fp8", FP8), ("fp8-block", FP8), ("static", FP8), ("fp8", MATRIX_FP8), ("static", MATRIX_FP8)]
)
@pytest.mark.covers("quantize_rows", "gemm", form="fp8", kernel=MATRIX_FP8)
def test_fp8_tensor_cores_match_a_reference_that_rounds_activations(target, form, kernel):
    if target.emulated and kernel is FP8:
        pytest.skip("cuBLASLt needs a GPU")
    rig = Rig(target)
    skip_unless_usable(rig, kernel, target)
    weight = make_weight(rig, "fp8" if form == "static" else form, 400, 4224)
    if form == "static":
        weight = replace(weight, activations=Fp8Activations("static", 0.02))
    ours, theirs = packed(rig, weight, 100)
    if not ours.activations:
        pytest.skip("only sm_90 takes scales by block")
    x = (rig.random(100, 4224) * torch.linspace(0.1, 3, 4224)).to(rig.dtype).float()
    want, unrounded = torch.empty(2, 100, 400)
    rig.reference.ops.matmul(Activations(x), Matmul(theirs, kernel), want)
    rig.reference.ops.matmul(Activations(x), Matmul(theirs, LIBRARY), unrounded)
    for got in (rig.poisoned(100, 400), rig.poisoned(100, 408)[:, :400]):
        rig.cuda.ops.matmul(Activations(rig.ours(x)), Matmul(ours, kernel), got)
        assert (got.cpu() - want).norm() < 0.25 * (unrounded - want).norm()


@pytest.mark.parametrize(("form", "kernel"), [("bf16", MATRIX), ("int4", MATRIX), ("fp8", MATRIX_FP8)])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_every_tiling_of_the_matrix_kernel_matches_reference(target, form, kernel, tile, monkeypatch):
    rig = Rig(target)
    skip_unless_usable(rig, kernel, target)
    tokens, rows, columns = (270, 1040, 256) if target.emulated else (1030, 9040, 1152)
    ours, theirs = weights(rig, form, tokens, rows, columns)
    x, got, want = rig.random(tokens, columns), rig.poisoned(tokens, rows // 2), torch.empty(tokens, rows // 2)
    monkeypatch.setattr(products, "gemm_tiling", lambda *_: GemmTiling(*tile, 1 + tile[1] // 3, 1))
    rig.cuda.ops.gated_matmul(Activations(rig.ours(x)), Matmul(ours, kernel), "silu", got)
    rig.reference.ops.gated_matmul(Activations(x), Matmul(theirs, kernel), "silu", want)
    rig.assert_close(got, want, roundings=3)


@main_formats
@exact_kernels
def test_logits_keep_float32(target, form, kernel):
    rig = Rig(target)
    skip_unless_usable(rig, kernel, target)
    if kernel is LIBRARY and target.emulated:
        pytest.skip("torch has this product only on a GPU")
    ours, theirs = weights(rig, form, 35, 301, 320)
    x, got = rig.random(35, 320), rig.poisoned(35, 304, dtype=torch.float32)
    rig.cuda.ops.matmul(Activations(rig.ours(x)), Matmul(ours, kernel), got[:, :301])
    want = x @ theirs.data.to(rig.dtype).float().T + theirs.bias
    torch.testing.assert_close(got[:, :301].cpu(), want, atol=1e-4, rtol=0)


@main_formats
@exact_kernels
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.covers("activate", form="bf16", kernel=LIBRARY)
def test_gated_product_matches_reference(target, form, kernel, activation):
    rig = Rig(target)
    skip_unless_usable(rig, kernel, target)
    ours, theirs = weights(rig, form, 37, 2 * 200, 328)
    rig.buffers.reserve(Region.PROJECTED, rig.dtype, 37, 2 * 200)
    x, got, want = rig.random(37, 328) * 2, rig.poisoned(37, 200), torch.empty(37, 200)
    rig.cuda.ops.gated_matmul(Activations(rig.ours(x)), Matmul(ours, kernel), activation, got)
    rig.reference.ops.gated_matmul(Activations(x), Matmul(theirs, kernel), activation, want)
    rig.assert_close(got, want, roundings=3)


@pytest.mark.parametrize(("tokens", "kernel"), [(1, VECTOR), (7, VECTOR), (21, VECTOR), (50, MATRIX), (50, LIBRARY)])
@pytest.mark.covers("lora_a", tokens=7)
@pytest.mark.covers("lora_a", tokens=21)
def test_each_token_gets_its_own_adapter(target, tokens, kernel):
    rig = Rig(target)
    skip_unless_usable(rig, kernel, target)
    ours, theirs = weights(rig, "int4", tokens, 2 * 72, 4200)
    rig.buffers.reserve(Region.PROJECTED, rig.dtype, tokens, 2 * 72)
    ranks = torch.tensor([24, 0, 8], dtype=torch.int32)
    used = torch.arange(24) < ranks[:, None]
    lora = LoraPool(rig.random(3, 24, 4200, scale=1 / 64) * used[..., None], rig.random(144, 3, 24) * used / 4, ranks)
    rig.cuda.ops.reserve_lora(3, 24)
    state = rig.reference.state
    state.slots[:4, -2] = torch.tensor([0, -1, 2, 1])
    counts = [len(part) for part in torch.arange(tokens).chunk(4)]
    for slot, count in enumerate(counts):
        state.segments[slot] = torch.tensor([slot, 0, count, 0, sum(counts[:slot]), 0, 0])
    state.segment_count[0] = len(counts)
    rig.begin_step(StepShape(tokens, adapters=True))
    assert state.tokens[0, ADAPTER] == 0

    x, got, want = rig.random(tokens, 4200), rig.poisoned(tokens, 72), torch.empty(tokens, 72)
    on_device = LoraPool(rig.ours(lora.lora_a), rig.ours(lora.lora_b), ranks.to(rig.device))
    rig.settle()
    rig.cuda.ops.gated_matmul(Activations(rig.ours(x)), Matmul(ours, kernel, on_device), "silu", got)
    rig.reference.ops.gated_matmul(Activations(x), Matmul(theirs, kernel, lora), "silu", want)
    rig.assert_close(got, want, roundings=4)


def down_norm_up(backend, x, residual, down, norm, up):
    normed, out = torch.empty_like(residual), residual.new_empty(len(x), up.rows)
    x = backend.ops.matmul_add_norm(
        Activations(x), Matmul(down, VECTOR), residual, replace(norm, inverse_perm=up.inverse_perm), normed
    )
    backend.ops.matmul(x, Matmul(up, VECTOR), out)
    return out


@pytest.mark.parametrize(
    ("form", "dtype"), [("bf16", "bf16"), ("bf16", "fp16"), ("int4-act-order", "bf16"), ("fp8-block", "bf16")]
)
@pytest.mark.covers("gemv", "small_gemm", form="int4-act-order")
def test_deferred_norm_matches_reference_and_gives_a_row_the_same_bits_in_any_batch(target, form, dtype):
    rig = Rig(target, DTYPES[dtype])
    hidden = (432 if target.emulated else 4432) - (8 if form == "bf16" else 0)
    down, up = weights(rig, form, 32, hidden, 1160), weights(rig, form, 32, 1320 if target.emulated else 29_000, hidden)
    x, residual, gain = rig.random(32, 1160), rig.random(32, hidden), rig.random(hidden, scale=4)
    residual[5, 7] = 30_000  # Times the gain, this would overflow fp16.
    residual = residual.to(rig.dtype).float()
    norm = make_norm(gain.to(rig.device), 1e-5)

    def run(rows):
        ours = rig.ours(residual[rows])
        return down_norm_up(rig.cuda, rig.ours(x[rows]), ours, down[0], norm, up[0]), ours

    got, got_residual = run(slice(None))
    for rows in (slice(5, 6), slice(20, 27), slice(3, 18)):
        assert all(map(torch.equal, run(rows), (got[rows], got_residual[rows])))
    rig.assert_close(got, down_norm_up(rig.reference, x, residual, down[1], make_norm(gain, 1e-5), up[1]), roundings=3)
    rig.assert_close(got_residual, residual)


@pytest.mark.covers("gemm", "add_norm")
def test_partial_sums_of_many_tokens_go_straight_into_the_norm(target):
    rig = Rig(target)
    skip_unless_usable(rig, MATRIX, target)
    ours, theirs = weights(rig, "int4", 40, 72, 3000)
    rig.buffers.reserve(Region.DELTA, rig.dtype, 40, 72)
    x, residual, gain = rig.random(40, 3000), rig.random(40, 72), rig.random(72)
    got, want, norm = rig.poisoned(40, 72), torch.empty(40, 72), make_norm(gain.to(rig.device), 1e-5)
    rig.cuda.ops.matmul_add_norm(Activations(rig.ours(x)), Matmul(ours, MATRIX), rig.ours(residual), norm, got)
    rig.reference.ops.matmul_add_norm(Activations(x), Matmul(theirs, MATRIX), residual, make_norm(gain, 1e-5), want)
    rig.assert_close(got, want, roundings=3)


@pytest.mark.parametrize("form", ["bf16", "affine4", "affine8", "nvfp4", "fp8"])
@pytest.mark.covers("embed", form="affine4")
def test_embedding_matches_reference_and_is_zero_for_rows_held_elsewhere(target, form):
    rig = Rig(target)
    ours, theirs = weights(rig, form, 6, 29, 4200, bias=False)
    for state in (rig.cuda.state, rig.reference.state):
        state.tokens[:6, ID] = torch.tensor([12, 9, 10, 39, 38, 21])
    got, want = rig.poisoned(6, 4200), torch.empty(6, 4200)
    rig.cuda.ops.embed(ours, 10, 3.0, got)
    rig.reference.ops.embed(theirs, 10, 3.0, want)
    assert want.any(1).tolist() == [True, False, True, False, True, True]
    rig.assert_close(got, want)
