"""Which weight and kernel run a matmul. docs/performance.md has the measurements behind the crossovers."""

from collections.abc import Set

from oarlock.kernels.limits import SMALL_GEMM_TOKENS
from oarlock.kernels.operands import MatmulKernel, Matrix
from oarlock.kernels.state import Purpose, StepShape

_COPY_TOKENS = 128  # Beyond this, arithmetic bounds a matmul, and a smaller weight saves little.
# From here, FP8 tensor cores repay the pass that rounds the activations.
_GEMM_FP8_TOKENS, _LIBRARY_FP8_TOKENS = 64, 160
_LIBRARY_TOKENS = 160  # From here, a library's many tile sizes win where we have nothing to fuse and no sum to split.
_SMALL_GEMM_PASSES_TOKENS = 3 * SMALL_GEMM_TOKENS  # Without gemm: beyond this, unpacking for cuBLAS is cheaper.


def choose_matrix(exact: Matrix, copy: Matrix | None, draft: Matrix | None, step: StepShape) -> Matrix:
    if step.purpose is Purpose.DRAFT:
        return draft or exact
    decodes = step.decoding or step.purpose is Purpose.VERIFY
    return copy if copy and decodes and step.tokens <= _COPY_TOKENS else exact


def choose_kernel(matrix: Matrix, gated: bool, tokens: int, available: Set[MatmulKernel]) -> MatmulKernel:
    if tokens <= SMALL_GEMM_TOKENS:
        return MatmulKernel.SMALL_GEMM
    library_wins = tokens >= _LIBRARY_TOKENS and matrix.rows > matrix.columns and not gated
    if matrix.activations:
        ours = MatmulKernel.GEMM_FP8 in available and matrix.activations.scaling != "group"
        theirs = MatmulKernel.CUBLAS_FP8 in available and tokens % 4 == 0
        if theirs and tokens >= _LIBRARY_FP8_TOKENS and (library_wins or not ours):
            return MatmulKernel.CUBLAS_FP8
        if ours and tokens >= _GEMM_FP8_TOKENS:
            return MatmulKernel.GEMM_FP8
    if MatmulKernel.GEMM in available and (matrix.packed or not library_wins):
        return MatmulKernel.GEMM
    if not matrix.packed:
        return MatmulKernel.CUBLAS
    return MatmulKernel.SMALL_GEMM if tokens <= _SMALL_GEMM_PASSES_TOKENS else MatmulKernel.CUBLAS
