"""The weights in a checkpoint's files."""

from pathlib import Path

import torch
from torch import Tensor

from oarlock.checkpoint.dialects.choose import choose_dialects
from oarlock.checkpoint.dialects.dialect import Part
from oarlock.checkpoint.tensors import FLOATS, Tensors
from oarlock.core.spec import ModelSpec
from oarlock.formats.weight import Weight


class StoredSource:
    def __init__(self, folder: Path, spec: ModelSpec, device: torch.device) -> None:
        self._tied_head = spec.tied_head
        self._dialects = choose_dialects(folder)
        self._tensors = Tensors(folder, device, getattr(torch, spec.dtype))

    def has(self, tensor_name: str) -> bool:
        return tensor_name in self._tensors

    def vector(self, tensor_name: str, length: int, part: range | None = None) -> Tensor:
        values = self._tensors.read(tensor_name, FLOATS, (length,), range(length) if part is None else part)
        return values.to(self._tensors.dtype)

    def linear(self, module_name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        tied = ["model.embed_tokens", "lm_head"]  # A tied pair may be saved under either name.
        for module in tied if self._tied_head and module_name in tied else [module_name]:
            for dialect in self._dialects:
                if self.has(f"{module}.{dialect.marker}"):
                    return dialect.read(self._tensors, Part(module, shape, rows, columns))
        names = " or ".join(f"{module_name}.{dialect.marker}" for dialect in self._dialects)
        raise self._tensors.error(names, "is missing")

    def check_all_used(self) -> None:
        for name in sorted(self._tensors.unread):
            if not self._is_harmless(name):
                raise self._tensors.error(name, "has no place in the model that config.json describes")

    def _is_harmless(self, name: str) -> bool:
        if name.endswith(".bias"):  # AutoGPTQ saves a bias of zeros for every projection.
            return not self._tensors.read(name, FLOATS, self._tensors.shape(name)).any()
        return ".rotary_emb." in name

    def close(self) -> None:
        self._tensors.close()
