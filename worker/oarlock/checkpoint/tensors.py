"""Copies checked slices of a checkpoint's tensors to a device."""

from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from oarlock.checkpoint.shards import INDEX, UNSHARDED, open_tensors
from oarlock.core.errors import CheckpointError

FLOATS = ("BF16", "F16", "F32")
WORDS = ("I32",)
INTEGERS = ("I32", "I64")


class Tensors:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.folder = folder
        self.dtype = dtype  # The model's.
        self._device = device
        with ExitStack() as stack:
            self._stored = open_tensors(folder, "pt", stack)
            self._files = stack.pop_all()
        if not self._stored:
            raise CheckpointError(f"{folder} has no {UNSHARDED[0]} or {INDEX}; only safetensors weights are read")
        self.unread = set(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._stored:
            raise self.error(name, "is missing")
        return tuple(self._stored[name].get_shape())

    def read(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...], *part: range) -> Tensor:
        """A contiguous copy of `part`, a range for each leading dimension, of a tensor whose whole has `shape`."""
        found, stored = self.shape(name), self._stored[name]
        if stored.get_dtype() not in dtypes:
            raise self.error(name, f"has dtype {stored.get_dtype()}, expected {' or '.join(dtypes)}")
        if found != shape:
            raise self.error(name, f"has shape {list(found)}, expected {list(shape)}")
        self.unread.discard(name)
        mapped: Tensor = stored[tuple(slice(each.start, each.stop) for each in part) or ...]
        return mapped.to(self._device, copy=True, memory_format=torch.contiguous_format)

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.folder}: tensor {name} {problem}")

    def close(self) -> None:
        self._stored.clear()
        self._files.close()
