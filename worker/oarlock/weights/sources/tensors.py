"""Copies checked slices of a checkpoint's tensors to a device."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from oarlock.core.errors import CheckpointError
from oarlock.weights.sources.shards import INDEX, UNSHARDED, open_tensors

FLOATS = ("BF16", "F16", "F32")
WORDS = ("I32",)
INTEGERS = ("I32", "I64")
BYTES = ("U8",)


def copy_to(device: torch.device, view: Tensor) -> Tensor:
    """Unlike contiguous(), this also gives an aligned start, and plain strides to dimensions of size 1."""
    if view.ndim == 2 and view.stride(1) != 1 and view.device != device:  # The device transposes faster.
        view = view.T.to(device).T
    return view.to(device, copy=True, memory_format=torch.contiguous_format)


@dataclass(frozen=True, slots=True)
class _StandIn:
    """For safetensors' lazy slice."""

    dtype: str
    values: Tensor

    def get_dtype(self) -> str:
        return self.dtype

    def get_shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def __getitem__(self, _: object) -> Tensor:
        return self.values


class Tensors:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.folder = folder
        self.dtype = dtype  # The model's.
        self.device = device
        with ExitStack() as stack:
            self._stored = open_tensors(folder, "pt", stack)
            self._files = stack.pop_all()
        if not self._stored:
            raise CheckpointError(f"{folder} has no {UNSHARDED[0]} or {INDEX}; only safetensors weights are read")
        self.unread = set(self._stored)

    def derived(self, tensors: Mapping[str, tuple[str, Tensor]]) -> "Tensors":
        """Others that are read in the same way: by name, the stored tensor that each was made from, and its values."""
        other = copy.copy(self)
        other._stored = {name: _StandIn(self.header(source)[0], values) for name, (source, values) in tensors.items()}
        other.unread = set(tensors)
        return other

    def mapped(self, name: str) -> Tensor:
        """Like `view`, but unchecked, and it does not count as read."""
        values: Tensor = self._stored[name][...]
        return values

    def header(self, name: str) -> tuple[str, tuple[int, ...]]:
        return self._stored[name].get_dtype(), self.shape(name)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def holds(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> bool:
        return name in self and self._stored[name].get_dtype() in dtypes and self.shape(name) == shape

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._stored:
            raise self.error(name, "is missing")
        return tuple(self._stored[name].get_shape())

    def view(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Tensor:
        """A whole tensor mapped from its file. Only the bytes that are used are read; a copy to meta uses none."""
        found, stored = self.shape(name), self._stored[name]
        if stored.get_dtype() not in dtypes:
            raise self.error(name, f"has dtype {stored.get_dtype()}, expected {' or '.join(dtypes)}")
        if shape is not None and found != shape:
            raise self.error(name, f"has shape {list(found)}, expected {list(shape)}")
        self.unread.discard(name)
        return self.mapped(name)

    def read(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...], *part: range) -> Tensor:
        """A contiguous copy of `part`, a range for each leading dimension, of a tensor whose whole has `shape`."""
        whole = self.view(name, dtypes, shape)
        return copy_to(self.device, whole[tuple(slice(each.start, each.stop) for each in part)])

    def is_blank(self, values: Tensor) -> bool:
        """Whether a small tensor's values must be guessed, in planning from files that have only their headers."""
        return self.device.type == "meta" and not values.any()

    def scale(self, name: str) -> float:
        """A tensor of one positive number."""
        if self.is_blank(values := self.view(name, FLOATS)):
            return 1.0
        if values.numel() != 1 or not 0 < float(values) < float("inf"):
            raise self.error(name, "is not one positive number")
        return float(values)

    def skip(self, *names: str) -> None:
        """For tensors that may be present and are not needed."""
        self.unread.difference_update(names)

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.folder}: tensor {name} {problem}")

    def close(self) -> None:
        self._stored.clear()
        self._files.close()
