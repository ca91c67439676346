"""What every block of one rank works with."""

from dataclasses import dataclass

from torch import Tensor

from oarlock.comm.collectives import Collectives
from oarlock.core.plan import StepLimits
from oarlock.core.settings import Settings
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.interface import Backend, Ops
from oarlock.models.sharding import Shard


@dataclass(frozen=True, slots=True)
class RankContext:
    settings: Settings
    backend: Backend
    buffers: Buffers
    collectives: Collectives

    @property
    def ops(self) -> Ops:
        return self.backend.ops

    @property
    def shard(self) -> Shard:
        return self.collectives.shard

    @property
    def limits(self) -> StepLimits:
        return self.backend.state.limits

    def reserve(self, region: Region, columns: int) -> None:
        """Room for activations of that width, in the largest step."""
        self.buffers.reserve(region, self.ops.dtype, self.limits.tokens, columns)

    def scratch(self, region: Region, *shape: int) -> Tensor:
        return self.buffers.view(region, self.ops.dtype, *shape)
