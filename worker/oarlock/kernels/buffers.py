"""One rank's scratch memory, streams and events. It is sized once, before the KV pool takes the rest."""

import math
from enum import Enum, auto
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class Region(Enum):
    RESIDUAL = auto()
    NORMED = auto()
    SQUARES = auto()  # Partial sums for a norm whose division is deferred.
    HEAD_SQUARES = auto()  # For norms across all heads.
    PROJECTED = auto()  # QKV, gate and up, logits.
    MIXED = auto()  # Attention's output, the MLP's intermediate, the sampler's vocabulary chunks.
    DELTA = auto()  # What is added to the residual; the tokens that need logits.
    LAYER_INPUTS = auto()
    JOINED = auto()  # A draft head's inputs, side by side.
    INPUT = auto()  # A matmul's input, reordered or rounded to FP8.
    LORA_MIDDLE = auto()  # The middle of the adapters' two matmuls.
    ROUTER = auto()  # The experts' logits.
    ROUTES = auto()  # Which tokens each expert takes, and with what weights.
    EXPERT_MIDDLE = auto()  # The experts' intermediates.
    WORKSPACE = auto()  # Lives within one operation: unpacked weights, partial sums, adjusted logits.
    SPLITS = auto()  # The step's work for decode attention,
    TILES = auto()  # and for prefill attention.
    SHORTLISTS = auto()  # What the ranks exchange to sample.
    LATENT_WORK = auto()  # The step's work for latent attention.
    ABSORBED = auto()  # Its absorbed queries, and then their results.
    EXPANDED = auto()  # Keys and values made from latents, for a prompt's chunks.
    COUNTERS = auto()  # Zero between kernels.


class Buffers:
    """Each region is as large as the largest use that was reserved."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sizes = dict.fromkeys(Region, 0)
        self._regions: dict[Region, Tensor] = {}
        self._module: Any = torch.cuda if device.type == "cuda" else torch.cpu  # A CPU's streams do nothing.
        stream = partial(torch.cuda.Stream, device) if device.type == "cuda" else torch.cpu.Stream
        self.compute_stream: Any = stream()  # The default stream cannot be captured in a graph.
        self.upload_stream: Any = stream()

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.values())

    def reserve(self, region: Region, dtype: torch.dtype, *shape: int) -> None:
        self._sizes[region] = max(self._sizes[region], math.prod(shape) * dtype.itemsize)

    def allocate(self) -> None:
        self._regions = {
            region: torch.zeros(size, dtype=torch.uint8, device=self.device) for region, size in self._sizes.items()
        }

    def size(self, region: Region) -> int:
        return self._sizes[region]

    def view(self, region: Region, dtype: torch.dtype, *shape: int) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > self.size(region):
            raise ValueError(f"{shape} of {dtype} needs {size} bytes, and {region.name} has {self.size(region)}")
        return self._regions[region][:size].view(dtype).view(shape)

    def host_tensor(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Host memory that the device copies to and from without a wait."""
        return torch.zeros(shape, dtype=dtype, pin_memory=self.device.type == "cuda")

    def mapped(self, dtype: torch.dtype, count: int) -> tuple[NDArray[Any], Tensor]:
        """Host memory, and the same as a tensor that kernels read in place."""
        host = self.host_tensor(dtype, count)
        if self.device.type != "cuda":
            return host.numpy(), host
        exposed = SimpleNamespace(__cuda_array_interface__=host.numpy().__array_interface__, owner=host)
        with torch.cuda.device(self.device):
            tensor = torch.as_tensor(exposed, device=self.device)
        if tensor.data_ptr() != host.data_ptr():
            raise RuntimeError(f"torch copied pinned memory to {self.device}, where it was to be read in place")
        return host.numpy(), tensor

    def event(self) -> Any:
        return self._module.Event()

    def on(self, stream: Any) -> Any:
        """A context in which work goes to `stream`."""
        return self._module.stream(stream)

    def close(self) -> None:
        self._regions.clear()
