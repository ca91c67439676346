"""The CUDA back end and the reference side by side."""

import shutil
from dataclasses import dataclass, field, replace

import pytest
import torch

from oarlock.core.plan import StepLimits
from oarlock.kernels.buffers import Buffers, Region
from oarlock.kernels.cuda.backend import cuda_backend
from oarlock.kernels.cuda.runtime.gpu import H100, Gpu
from oarlock.kernels.cuda.runtime.launcher import Launcher
from oarlock.kernels.reference.backend import reference_backend
from oarlock.kernels.state import DeviceState
from tests.kernels.emulator.launcher import EmulatingLauncher

SMALLEST_SHARED_BYTES = 101_376  # sm_86, sm_89 and sm_120
CPU = torch.device("cpu")
NEEDS_COMPILER = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")


@dataclass
class Target:
    """Where kernels run: on the GPU or emulated, with Hopper's instructions or without."""

    emulated: bool
    portable: bool
    cache: object
    overlap: bool = True  # Whether a kernel may start before the previous one ends.
    launchers: list = field(default_factory=list)

    @property
    def device(self):
        return CPU if self.emulated else torch.device("cuda", 0)

    def launcher(self, dtype):
        gpu = replace(H100, sms=6) if self.emulated else Gpu.of(self.device)
        if self.portable:
            gpu = replace(gpu, tma=False, dependent_launch=False, shared_bytes=SMALLEST_SHARED_BYTES)
        gpu = replace(gpu, dependent_launch=gpu.dependent_launch and self.overlap)
        self.launchers.append((EmulatingLauncher if self.emulated else Launcher)(gpu, dtype, self.cache))
        return self.launchers[-1]


class PoisonedBuffers(Buffers):
    """Each region has what was reserved so far and no more, and starts as NaN."""

    def __init__(self, device):
        super().__init__(device)
        self.allocate()

    def reserve(self, region, dtype, *shape):
        super().reserve(region, dtype, *shape)
        if (size := self.size(region)) > len(self._regions[region]):
            fill = 0 if region is Region.COUNTERS else 255
            self._regions[region] = torch.full((size,), fill, dtype=torch.uint8, device=self.device)


class Rig:
    def __init__(self, target, dtype=torch.bfloat16, limits=StepLimits(8, 256, 64, 256)):  # noqa: B008
        self.device, self.dtype = target.device, dtype
        self.emulated = target.emulated
        self.buffers, self.launcher = PoisonedBuffers(self.device), target.launcher(dtype)
        self.cuda = cuda_backend(self.launcher, self.buffers, DeviceState(limits, self.device))
        self.reference = reference_backend(DeviceState(limits, CPU))
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape, scale=1.0):
        """Float32 on the CPU, of values that the kernels' dtype holds exactly."""
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype).float()

    def ours(self, tensor):
        return self.fresh(tensor.to(self.device, self.dtype))

    def fresh(self, tensor):
        """Until `settle`, it counts as the previous kernel's result, which may be read only after the wait."""
        if self.emulated:
            self.launcher.mark_written(tensor)
        return tensor

    def poisoned(self, *shape, dtype=None):
        return torch.full(shape, torch.nan, dtype=dtype or self.dtype, device=self.device)

    def begin_step(self, shape):
        """On both back ends, from the reference's state."""
        self.cuda.state.words.copy_(self.reference.state.words)
        self.cuda.ops.begin_step(shape)
        self.reference.ops.begin_step(shape)
        self.settle()

    def settle(self):
        """Kernels read weights and splits early; in a real step those were finished long before."""
        (self.launcher if self.emulated else torch.cuda).synchronize()

    def assert_close(self, got, want, roundings=2, scale=None):
        """Within so many roundings to the kernels' dtype, of `scale` or else each row's largest value."""
        bound = (
            roundings * torch.finfo(self.dtype).eps * (want.abs().amax(-1, keepdim=True) if scale is None else scale)
        )
        excess = ((got.cpu().float() - want).abs() - bound).nan_to_num(torch.inf)
        assert excess.max() <= 0, (
            f"{int((excess > 0).sum())} of {want.numel()} wrong, first at {(excess > 0).nonzero()[0]}"
        )
