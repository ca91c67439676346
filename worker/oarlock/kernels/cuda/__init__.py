"""The CUDA back end: compiles the kernels in csrc/ and launches them."""
