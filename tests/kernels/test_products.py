import pytest
import torch

from oarlock.core.arithmetic import ceil_div, round_up
from oarlock.formats.dense import DenseWeight
from oarlock.formats.packed_int import PackedIntWeight
from oarlock.kernels.backend import Activations, ProductKernel
from oarlock.layers.context import make_norm
from tests.kernels.rig import Rig

BF16, FP16 = torch.bfloat16, torch.float16
# dtype, and for int4: group, zero points, lead
FORMATS = {
    "bf16": (BF16, None),
    "fp16": (FP16, None),
    "int4": (BF16, (128, False, 0)),
    "int4-zeros-g32-cut": (BF16, (32, True, 24)),
    "int4-fp16-g64": (FP16, (64, False, 0)),
    "int4-fp16-zeros-g384-cut": (FP16, (384, True, 200)),
}
every_format = pytest.mark.parametrize("form", FORMATS)
main_formats = pytest.mark.parametrize("form", ["bf16", "int4"])


def weights(rig, form, rows, columns, bias=True):
    """The same random matrix for the kernels and for the reference."""
    if (packing := FORMATS[form][1]) is None:
        weight = DenseWeight(rig.random(rows, columns, scale=columns**-0.5))
    else:
        group, zeros, lead = packing
        groups, random = (rows, ceil_div(lead + columns, group)), {"generator": rig.generator}
        codes = torch.randint(-(2**31), 2**31, (rows, ceil_div(lead + columns, 8)), dtype=torch.int32, **random)
        points = torch.randint(16, groups, dtype=torch.uint8, **random) if zeros else None
        weight = PackedIntWeight(codes, rig.random(*groups, scale=columns**-0.5 / 5), points, group, lead, columns)
    offsets = rig.random(rows) if bias else None
    ours = rig.cuda.pack(weight.map_rows(lambda part: part.to(rig.device)), rig.ours(offsets) if bias else None)
    rig.settle()
    return ours, rig.reference.pack(weight, offsets)


def padded_input(rig, tokens, columns):
    return torch.nn.functional.pad(rig.random(tokens, columns), (0, -columns % 8))


def skip_unless_usable(rig, kernel, form, target):
    if kernel is ProductKernel.MATRIX and not (rig.cuda.has_matrix_kernel and FORMATS[form][1]):
        pytest.skip("the matrix kernel is for packed weights on sm_90")
    if kernel is ProductKernel.LIBRARY and target.portable and target.emulated:
        pytest.skip("the same code as with Hopper's instructions")


CASES = {
    ProductKernel.VECTOR: [(1, 1, 8), (3, 250, 1100), (8, 40, 4200), (13, 333, 576), (31, 100, 1288), (40, 24, 72)],
    ProductKernel.MATRIX: [(33, 5, 8), (70, 250, 1100), (129, 530, 264), (40, 64, 3000)],
    ProductKernel.LIBRARY: [(33, 250, 1100), (50, 17, 8)],
}


@every_format
@pytest.mark.parametrize("kernel", ProductKernel)
def test_product_matches_reference(target, form, kernel):
    rig = Rig(target, FORMATS[form][0])
    skip_unless_usable(rig, kernel, form, target)
    for tokens, rows, columns in CASES[kernel]:
        ours, theirs = weights(rig, form, rows, columns, bias=tokens != 13)
        x, want = padded_input(rig, tokens, columns), torch.empty(tokens, rows)
        got = rig.poisoned(tokens + 1, round_up(rows, 8) + 8)
        rig.cuda.product(Activations(rig.ours(x)), ours, kernel, got[:-1, :rows])
        rig.reference.product(Activations(x), theirs, kernel, want)
        rig.assert_close(got[:-1, :rows], want)
        assert got[-1].isnan().all() and got[:, -8:].isnan().all()


@main_formats
@pytest.mark.parametrize("kernel", ProductKernel)
def test_logits_keep_float32(target, form, kernel):
    rig = Rig(target)
    skip_unless_usable(rig, kernel, form, target)
    if kernel is ProductKernel.LIBRARY and target.emulated:
        pytest.skip("torch has this product only on a GPU")
    ours, theirs = weights(rig, form, 301, 320)
    x, got = rig.random(35, 320), rig.poisoned(35, 304, dtype=torch.float32)
    rig.cuda.product(Activations(rig.ours(x)), ours, kernel, got[:, :301])
    torch.testing.assert_close(got[:, :301].cpu(), x @ theirs.data.to(BF16).float().T + theirs.bias, atol=1e-4, rtol=0)


@main_formats
@pytest.mark.parametrize("kernel", ProductKernel)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_product_matches_reference(target, form, kernel, activation):
    rig = Rig(target)
    skip_unless_usable(rig, kernel, form, target)
    ours, theirs = weights(rig, form, 2 * 200, 328)
    x, got, want = rig.random(37, 328) * 2, rig.poisoned(37, 200), torch.empty(37, 200)
    rig.cuda.gated_product(Activations(rig.ours(x)), ours, kernel, activation, got)
    rig.reference.gated_product(Activations(x), theirs, kernel, activation, want)
    rig.assert_close(got, want, roundings=3)


def down_norm_up(backend, x, residual, down, norm, up):
    normed, out = torch.empty_like(residual), residual.new_empty(len(x), up.rows)
    backend.product(backend.product_add_norm(x, down, residual, norm, normed), up, ProductKernel.VECTOR, out)
    return out


@pytest.mark.parametrize("form", ["bf16", "fp16", "int4"])
def test_deferred_norm_matches_reference_and_gives_a_row_the_same_bits_in_any_batch(target, form):
    rig = Rig(target, FORMATS[form][0])
    hidden = 424 if target.emulated else 4424
    down, up = weights(rig, form, hidden, 1160), weights(rig, form, 200, hidden)
    x, residual, gain = rig.random(32, 1160), rig.random(32, hidden), rig.random(hidden, scale=4)
    residual[5, 7] = 30_000  # Times the gain, this would overflow fp16.
    residual = residual.to(rig.dtype).float()

    def run(rows):
        ours = rig.ours(residual[rows])
        norm = make_norm(gain.to(rig.device), 1e-5)
        return down_norm_up(rig.cuda, rig.ours(x[rows]), ours, down[0], norm, up[0]), ours

    got, got_residual = run(slice(None))
    for rows in (slice(5, 6), slice(20, 27), slice(3, 18)):
        assert all(map(torch.equal, run(rows), (got[rows], got_residual[rows])))
    rig.assert_close(got, down_norm_up(rig.reference, x, residual, down[1], make_norm(gain, 1e-5), up[1]), roundings=3)
    rig.assert_close(got_residual, residual)


@pytest.mark.parametrize("hidden", [8, 576, 8200])
def test_add_norm_matches_reference(target, hidden):
    rig = Rig(target)
    residual, delta, gain = rig.random(3, hidden), rig.random(3, hidden), rig.random(hidden)
    ours, got, want = rig.ours(residual), rig.poisoned(3, hidden), torch.empty(3, hidden)
    for change in (None, delta):
        rig.cuda.add_norm(ours, None if change is None else rig.ours(change), make_norm(gain.to(rig.device), 0.1), got)
        rig.reference.add_norm(residual, change, make_norm(gain, 0.1), want)
        rig.assert_close(got, want)
        rig.assert_close(ours, residual)


def test_gather_rows_gives_zeros_for_rows_held_elsewhere(target):
    rig = Rig(target)
    table, indices = rig.random(5, 4200), torch.tensor([12, 9, 10, 15, -1, 14], dtype=torch.int32)
    got = rig.poisoned(6, 4200)
    rig.cuda.gather_rows(rig.ours(table), indices.to(rig.device), 10, got)
    zeros = torch.zeros(4200)
    assert torch.equal(got.cpu().float(), torch.stack([table[2], zeros, table[0], zeros, zeros, table[4]]))
