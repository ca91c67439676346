"""Where a rank gets its part of each weight."""

from collections.abc import Hashable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from oarlock.core.settings import RandomFormat
from oarlock.models.spec import ModelSpec
from oarlock.models.tensors import StackSpec, VectorSpec
from oarlock.weights.dialects.choose import choose_dialect
from oarlock.weights.dialects.recipe import Recipe
from oarlock.weights.formats.stacks import ExpertRun
from oarlock.weights.formats.weight import Weight
from oarlock.weights.quantization import read_quantization
from oarlock.weights.sources.random_weights import RandomSource, Recipes, projections_in
from oarlock.weights.sources.shards import has_weights
from oarlock.weights.sources.stored import StoredSource


class WeightSource(Protocol):
    """Results are contiguous copies on the source's device. Vectors and dense weights have the model's dtype."""

    def vector(self, spec: VectorSpec) -> Tensor:
        """A norm's weight, a bias, or another small tensor, by its full name."""

    def integers(self, spec: VectorSpec) -> Tensor:
        """A whole tensor of them, outside any module."""

    def linear(self, module_name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        """Part of a weight whose whole has `shape`."""

    def experts(self, stack: StackSpec) -> list[ExpertRun]:
        """This rank's part of the held experts, in order."""

    def reorders(self, experts_module: str) -> bool:
        """Whether those experts are declared to have an act-order."""

    def kv_scales(self, attention_module: str) -> tuple[float, float]:
        """What keys and values are divided by in an FP8 cache, if the checkpoint was calibrated for one."""

    def likeness(self, layer: int) -> Hashable:
        """In planning, layers for which this and the spec are equal take equal memory, and only the first is built."""

    def check_all_used(self) -> None:
        """Refuses a tensor that was never asked for and could change the model's output."""

    def close(self) -> None: ...


def open_source(
    folder: Path, spec: ModelSpec, device: torch.device, random_weights: RandomFormat | None
) -> WeightSource:
    """On the meta device no weight is read, and a folder with none gets the formats that its configuration declares."""
    if random_weights is not None:
        return RandomSource(spec, device, projections_in(spec, random_weights))
    if device.type == "meta" and not has_weights(folder):
        return RandomSource(spec, device, _declared_recipes(folder, spec))
    return StoredSource(folder, spec, device)


def _declared_recipes(folder: Path, spec: ModelSpec) -> Recipes:
    if (quantization := read_quantization(folder)) is None:
        return projections_in(spec, "bf16")
    dialect = choose_dialect(quantization)
    # A router is no linear module to most tools, which therefore do not list it among those that they skip.
    routers = set() if quantization.method == "mlx" else {name for name, each in spec.modules.items() if each.router}
    fused = {name: each.fused.name for name, each in spec.modules.items() if each.fused}

    def recipe(module: str) -> Recipe | None:
        covered = all(map(quantization.covers, {module, fused.get(module, module)}))
        return dialect.recipe(module) if covered and module not in routers else None

    return recipe
