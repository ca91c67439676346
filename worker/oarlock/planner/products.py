"""Which weight and kernel run a product. docs/performance.md has the measurements behind the crossovers."""

from collections.abc import Set

from oarlock.kernels.operands import VECTOR_TOKENS, Matrix, ProductKernel
from oarlock.kernels.state import Purpose, StepShape

_COPY_TOKENS = 128  # Beyond this, arithmetic bounds a product, and a smaller weight saves little.
_FP8_TOKENS = 160  # From here, FP8 tensor cores repay the pass that rounds the activations.
_VECTOR_PASSES_TOKENS = 3 * VECTOR_TOKENS  # Without the matrix kernel: beyond this, unpacking for cuBLAS is cheaper.


def choose_matrix(exact: Matrix, copy: Matrix | None, draft: Matrix | None, step: StepShape) -> Matrix:
    if step.purpose is Purpose.GUESS:
        return draft or exact
    decodes = step.decoding or step.purpose is Purpose.VERIFY
    return copy if copy and decodes and step.tokens <= _COPY_TOKENS else exact


def choose_kernel(matrix: Matrix, tokens: int, available: Set[ProductKernel]) -> ProductKernel:
    if tokens <= VECTOR_TOKENS:
        return ProductKernel.VECTOR
    if matrix.activations and ProductKernel.FP8 in available and tokens >= _FP8_TOKENS:
        if ProductKernel.MATRIX_FP8 in available and matrix.activations.scaling != "group":
            return ProductKernel.MATRIX_FP8
        if tokens % 4 == 0:
            return ProductKernel.FP8
    if ProductKernel.MATRIX in available:
        return ProductKernel.MATRIX
    if not matrix.packed:
        return ProductKernel.LIBRARY
    return ProductKernel.VECTOR if tokens <= _VECTOR_PASSES_TOKENS else ProductKernel.LIBRARY
