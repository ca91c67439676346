"""What every dialect is asked, and what it offers."""

from dataclasses import dataclass
from typing import Protocol

from oarlock.checkpoint.tensors import Tensors
from oarlock.formats.weight import Weight


@dataclass(frozen=True, slots=True)
class Part:
    """Some rows and columns of a module's weight."""

    module: str
    shape: tuple[int, int]  # Of the whole weight.
    rows: range
    columns: range


class Dialect(Protocol):
    marker: str  # A module is in this dialect when it has a tensor of this name.

    def read(self, tensors: Tensors, part: Part) -> Weight: ...
