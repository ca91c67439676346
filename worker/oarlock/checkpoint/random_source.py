"""Random weights for benchmarks, made on the device."""

import zlib

import torch
from torch import Tensor

from oarlock.checkpoint.dialects.dialect import Part
from oarlock.checkpoint.dialects.int_grid import IntGrid
from oarlock.core.settings import RandomFormat
from oarlock.core.spec import ModelSpec
from oarlock.formats.dense import DenseWeight
from oarlock.formats.packed_int import word_count
from oarlock.formats.weight import Weight

_GROUP = 128
_CODE_DEVIATION = 4.64  # Root mean square of -8 to 7.
_LOGIT_DEVIATION = 1.5


class RandomSource:
    """Each tensor is drawn whole, from its name, and then cut, so that every rank count runs the same model."""

    def __init__(self, spec: ModelSpec, device: torch.device, weight_format: RandomFormat) -> None:
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._device = device
        self._format = weight_format
        self._tied_head = spec.tied_head

    def has(self, tensor_name: str) -> bool:
        return not tensor_name.endswith(".bias") and not (self._tied_head and tensor_name.startswith("lm_head."))

    def vector(self, tensor_name: str, length: int, part: range | None = None) -> Tensor:
        values = self._normal(tensor_name, (length,), 0.1, mean=0 if tensor_name.endswith(".bias") else 1)
        return values if part is None else values[part.start : part.stop].clone()

    def linear(self, module_name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        projection = module_name.endswith("_proj")
        deviation = (1 if projection else _LOGIT_DEVIATION) / shape[1] ** 0.5
        if projection and self._format == "int4":
            return self._int4(Part(module_name, shape, rows, columns), deviation)
        values = self._normal(module_name, shape, deviation)
        return DenseWeight(values if (len(rows), len(columns)) == shape else _cut(values, rows, columns).clone())

    def check_all_used(self) -> None:
        """There are no files, so nothing is left over."""

    def close(self) -> None:
        """There are no files to close."""

    def _int4(self, part: Part, deviation: float) -> Weight:
        grid, (rows, columns) = IntGrid(part, _GROUP), part.shape
        codes = torch.empty((rows, word_count(columns)), dtype=torch.int32, device=self._device)
        codes.random_(-(2**31), 2**31, generator=self._generator(part.module))
        # Scales of both signs: codes average below their zero, which would otherwise push every output one way.
        scales = self._normal(f"{part.module}.scales", (rows, grid.all_groups), 0.1)
        scales = (scales + torch.ones_like(scales).copysign(scales)) * (deviation / _CODE_DEVIATION)
        codes, scales = _cut(codes, part.rows, grid.column_words), _cut(scales, part.rows, grid.groups)
        return grid.weight(codes, scales, None, self._dtype)

    def _normal(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0) -> Tensor:
        values = torch.empty(shape, dtype=self._dtype, device=self._device)
        return values.normal_(mean, deviation, generator=self._generator(name))

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))


def _cut(whole: Tensor, rows: range, columns: range) -> Tensor:
    return whole[rows.start : rows.stop, columns.start : columns.stop]
