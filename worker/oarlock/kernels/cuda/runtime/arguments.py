"""Packs a kernel's `Args` struct from values given by name. The layout is read from the kernel's source."""

import re
import struct
from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import Tensor

from oarlock.core.arithmetic import round_up
from oarlock.kernels.cuda.runtime.compiler import HEADERS, KERNELS

# The format and the alignment of each plain type.
_PLAIN = {"*": ("Q", 8), "uint64_t": ("Q", 8), "int": ("i", 4), "float": ("f", 4), "TensorMap": ("128s", 64)}
_FIELD = re.compile(r"^\s*(?:const )?(\w+)(\*?) (\w+);", re.MULTILINE)


class StructPacker:
    """One struct. Every field must be given, and None is zero. A nested struct is given as a mapping."""

    def __init__(self, name: str, source: str) -> None:
        self._name = name
        body = source.partition(f"struct {name} {{")[2].partition("\n};")[0]
        self._fields: dict[str, tuple[int, struct.Struct | StructPacker]] = {}
        self.size, self.alignment = 0, 1
        for kind, star, field in _FIELD.findall(body):
            packer: struct.Struct | StructPacker
            if (star or kind) in _PLAIN:
                code, alignment = _PLAIN[star or kind]
                packer = struct.Struct(f"<{code}")
            else:
                packer = StructPacker(kind, source)
                alignment = packer.alignment
            offset = round_up(self.size, alignment)
            self._fields[field] = offset, packer
            self.size, self.alignment = offset + packer.size, max(self.alignment, alignment)
        if not self._fields or len(self._fields) != re.sub("//.*", "", body).count(";"):
            raise ValueError(f"struct {name} must declare one field a line")
        self.size = round_up(self.size, self.alignment)

    def pack_into(self, buffer: Any, start: int, values: Mapping[str, Any]) -> None:
        if values.keys() != self._fields.keys():
            missing, unknown = sorted(self._fields.keys() - values.keys()), sorted(values.keys() - self._fields.keys())
            raise TypeError(f"struct {self._name}: missing fields {missing}, unknown fields {unknown}")
        for field, value in values.items():
            offset, packer = self._fields[field]
            if value is not None:
                plain: Any = value.data_ptr() if isinstance(value, Tensor) else value
                packer.pack_into(buffer, start + offset, plain)


@cache
def args_packer(kernel: str) -> StructPacker:
    return StructPacker("Args", "".join(path.read_text() for path in [KERNELS[kernel], *HEADERS]))
