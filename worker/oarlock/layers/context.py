"""What every block of one rank works with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.comm.collectives import Collectives
from oarlock.core.sharding import Shard
from oarlock.kernels.backend import Activations, Backend, Matrix, Norm, ProductKernel
from oarlock.kernels.buffers import Buffers, Region
from oarlock.planner.products import choose_product


@dataclass(frozen=True, slots=True)
class RankContext:
    backend: Backend
    buffers: Buffers
    collectives: Collectives

    @property
    def shard(self) -> Shard:
        return self.collectives.shard

    def scratch(self, region: Region, *shape: int) -> Tensor:
        return self.buffers.view(region, self.backend.dtype, *shape)

    def kernel_for(self, matrix: Matrix, tokens: int) -> ProductKernel:
        return choose_product(matrix, tokens, self.backend.has_matrix_kernel)

    def product(self, x: Activations, matrix: Matrix, out: Tensor) -> None:
        self.backend.product(x, matrix, self.kernel_for(matrix, len(out)), out)


def make_norm(gain: Tensor, eps: float) -> Norm:
    return Norm(gain.float(), eps, max(float(gain.abs().max()), torch.finfo(torch.float32).eps))
