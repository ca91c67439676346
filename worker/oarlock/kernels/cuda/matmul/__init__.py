"""Matmuls: the weights' layouts, the choice of kernel, and its launch."""
