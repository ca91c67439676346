"""One rank's scratch memory, streams and events. It is sized once, before the KV pool takes the rest."""

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor


class Region(Enum):
    RESIDUAL = auto()
    NORMED = auto()
    SQUARES = auto()  # Partial sums for a norm whose division is deferred.
    PROJECTED = auto()  # QKV, gate and up, logits.
    MIXED = auto()  # Attention's output, the MLP's intermediate, the sampler's bands.
    DELTA = auto()  # What is added to the residual; the rows that need logits.
    WORKSPACE = auto()  # Lives within one operation: unpacked weights, gathered KV, partial sums, adjusted logits.
    COUNTERS = auto()  # Zero between kernels.


class Buffers:
    def __init__(self, sizes: Mapping[Region, int], device: torch.device) -> None:
        self.device = device
        self._regions = {region: torch.zeros(size, dtype=torch.uint8, device=device) for region, size in sizes.items()}
        self._module = torch.get_device_module(device)  # A CPU's streams and events do nothing.
        self.compute_stream = self._module.Stream()  # The default stream cannot be captured in a graph.
        self.upload_stream = self._module.Stream()

    def size(self, region: Region) -> int:
        return self._regions[region].numel()

    def view(self, region: Region, dtype: torch.dtype, *shape: int) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > self.size(region):
            raise ValueError(f"{shape} of {dtype} needs {size} bytes, and {region.name} has {self.size(region)}")
        return self._regions[region][:size].view(dtype).view(shape)

    def host_tensor(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Host memory that the device copies to and from without a wait."""
        return torch.zeros(shape, dtype=dtype, pin_memory=self.device.type == "cuda")

    def event(self) -> Any:
        return self._module.Event()

    def on(self, stream: Any) -> Any:
        """A context in which work goes to `stream`."""
        return self._module.stream(stream)

    def close(self) -> None:
        self._regions.clear()
