"""The operations a decoder needs, on two back ends: CUDA, and plain torch as its reference."""
