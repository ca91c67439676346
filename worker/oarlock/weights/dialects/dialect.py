"""What every dialect is asked, and what it offers."""

from dataclasses import dataclass
from typing import Protocol

from oarlock.weights.dialects.recipe import Recipe
from oarlock.weights.formats.quantized import QuantizedWeight
from oarlock.weights.sources.tensors import Tensors


@dataclass(frozen=True, slots=True)
class Part:
    """Some rows and columns of a module's weight."""

    module: str
    shape: tuple[int, int]  # Of the whole weight.
    rows: range
    columns: range


class Dialect(Protocol):
    @property
    def markers(self) -> tuple[str, ...]:
        """A module is in this dialect when it has a tensor of one of these names."""

    def read(self, tensors: Tensors, part: Part) -> QuantizedWeight: ...

    def recipe(self, module: str) -> Recipe | None:
        """The format that the configuration alone suggests, for a module that it does not exclude."""
