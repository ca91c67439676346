"""Reads one rank's part of the tensors that a spec lists."""

import torch
from torch import Tensor

from oarlock.kernels.operands import Norm


def make_norm(gain: Tensor, eps: float) -> Norm:
    return Norm(gain, eps, max(read_number(gain.abs().max()), torch.finfo(torch.float32).eps))


def read_number(tensor: Tensor) -> float:
    return 1.0 if tensor.is_meta else float(tensor)
