"""The emulator and the rig see the faults that they are there for. Each is put into a real kernel or operation."""

import importlib
import re
from pathlib import Path

import pytest
import torch

from oarlock.kernels.cuda.matmul.inputs import Inputs
from oarlock.kernels.cuda.runtime.compiler import KERNELS
from oarlock.kernels.operands import Activations, Matmul, MatmulKernel
from oarlock.kernels.state import StepShape
from tests.kernels.emulator import compiler
from tests.kernels.emulator.launcher import KernelFault
from tests.kernels.rig import NEEDS_COMPILER, Rig, Target
from tests.kernels.test_matmul import weights

pytestmark = NEEDS_COMPILER
WAIT = "await_previous_kernel();"
EARLY_READ = "a read of an earlier kernel's result before await_previous_kernel"


def test_the_default_tests_run_every_kernel():
    modules = [
        importlib.import_module(f"tests.kernels.{path.stem}") for path in Path(__file__).parent.glob("test_*.py")
    ]
    tests = [value for module in modules for name, value in vars(module).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", ()) if mark.name == "covers"]
    assert {kernel for mark in marks for kernel in mark.args} == set(KERNELS)


@pytest.fixture
def rig(tmp_path):
    return Rig(Target(emulated=True, portable=False, cache=tmp_path))


@pytest.fixture
def mutate(monkeypatch):
    """Replaces text in a kernel's source, with the headers that it includes."""

    def mutate(kernel, old, new):
        source_of = compiler.source_of
        mutant, count = re.subn(f"(?<!void )(?<!::){re.escape(old)}", new, source_of(kernel))  # Not the emulator's.
        assert count
        monkeypatch.setattr(compiler, "source_of", lambda name: mutant if name == kernel else source_of(name))

    return mutate


def gather(rig, table, index=0):
    out = rig.poisoned(1, table.shape[1])
    rig.cuda.ops.gather_rows(table, torch.tensor([index], dtype=torch.int32), out)
    return out


def multiply(rig, matrix, x):
    out = rig.poisoned(len(x), matrix.rows)
    rig.cuda.ops.matmul(Activations(x), Matmul(matrix, MatmulKernel.SMALL_GEMM), out)
    return out


@pytest.mark.parametrize(("kernel", "tokens"), [("gemv", 1), ("small_gemm", 9), ("split_k_reduce", 9)])
def test_a_matmul_without_its_wait_fails(rig, mutate, kernel, tokens):
    mutate(kernel, WAIT, "")
    matrix, _ = weights(rig, "bf16", tokens, 72, 72)  # With fewer rows, gemv would take nine tokens too.
    with pytest.raises(KernelFault, match=f"{kernel}: {EARLY_READ}"):
        multiply(rig, matrix, rig.ours(rig.random(tokens, 72)))


@pytest.mark.parametrize(
    ("instead", "fault"),
    [
        ("", "a write before await_previous_kernel .* of `out`"),
        ("return;", "no block calls await_previous_kernel"),
        (f"{WAIT} if (threadIdx.x == 0) __syncwarp(); else __syncthreads();", "deadlock"),
        (f"{WAIT} *reinterpret_cast<int*>(args.out + 1) = 0;", "a misaligned access"),
        (f"{WAIT} args.out[args.width] = 0;", "a write out of bounds .* byte 16 of `out`, which has 16"),
        (f"{WAIT} dynamic_shared()[0] = 0;", "past the block's shared memory"),
    ],
)
def test_a_fault_is_named(rig, mutate, instead, fault):
    mutate("gather_rows", WAIT, instead)
    with pytest.raises(KernelFault, match=fault):
        gather(rig, rig.random(2, 8).to(rig.dtype))


def test_a_result_is_unfinished_for_as_long_as_later_kernels_release_early(rig, mutate):
    mutate("gather_rows", WAIT, f"const Element early = *args.table; {WAIT} *args.out = early;")
    matrix, _ = weights(rig, "bf16", 1, 24, 72)
    x = rig.ours(rig.random(1, 72))
    first, _ = multiply(rig, matrix, x), multiply(rig, matrix, x)
    rig.begin_step(StepShape(1))  # It does not overlap.
    assert torch.equal(gather(rig, first), first)
    first, _ = multiply(rig, matrix, x), multiply(rig, matrix, x)
    with pytest.raises(KernelFault, match=f"{EARLY_READ} .* of `table`"):
        gather(rig, first)


def test_shared_variables_start_as_poison_in_every_block(rig, mutate):
    body = "__shared__ Element left[8]; if (threadIdx.x == 0) args.out[8 * blockIdx.x] = left[0], left[0] = 0; return;"
    mutate("gather_rows", WAIT, WAIT + body)
    out = torch.zeros(2, 8, dtype=rig.dtype)
    rig.cuda.ops.gather_rows(out.clone(), torch.zeros(2, dtype=torch.int32), out)
    assert out[:, 0].isnan().all()


def test_an_operation_that_reserves_too_little_fails(rig, monkeypatch):
    reserve = Inputs.reserve
    monkeypatch.setattr(Inputs, "reserve", lambda self, matrix, tokens: reserve(self, matrix, tokens - 1))
    matrix, _ = weights(rig, "int4-act-order", 3, 16, 256)
    with pytest.raises(ValueError, match="INPUT has"):
        multiply(rig, matrix, rig.ours(rig.random(3, 256)))
