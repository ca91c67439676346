"""Which kernel runs a product. docs/performance.md has the measurements behind the crossovers."""

from oarlock.kernels.backend import VECTOR_TOKENS, Matrix, ProductKernel

# Unpacking costs the same for any number of tokens, so cuBLAS wins only once there are many.
_MATRIX_KERNEL_TOKENS = 1024
_VECTOR_PASSES_TOKENS = 3 * VECTOR_TOKENS


def choose_product(matrix: Matrix, tokens: int, has_matrix_kernel: bool) -> ProductKernel:
    if tokens <= VECTOR_TOKENS:
        return ProductKernel.VECTOR
    if matrix.packing is None:
        return ProductKernel.LIBRARY
    if has_matrix_kernel:
        return ProductKernel.MATRIX if tokens <= _MATRIX_KERNEL_TOKENS else ProductKernel.LIBRARY
    return ProductKernel.VECTOR if tokens <= _VECTOR_PASSES_TOKENS else ProductKernel.LIBRARY
