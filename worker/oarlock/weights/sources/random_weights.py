"""Random weights, made on the device: for benchmarks, and for planning a model whose own are absent."""

import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import log2
from statistics import pstdev

import torch
from torch import Tensor

from oarlock.core.arithmetic import ceil_div
from oarlock.core.settings import RandomFormat
from oarlock.models.blocks.experts import ExpertsSpec
from oarlock.models.sharding import Shard
from oarlock.models.spec import EMBEDDING, ModelSpec, layer_prefix
from oarlock.models.tensors import LinearSpec, StackSpec, VectorSpec
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.dialects.grid import PER_CHANNEL, Grid, shuffled_groups
from oarlock.weights.dialects.recipe import MXFP4, MXFP8, NORMAL_FLOAT4, NVFP4, Recipe
from oarlock.weights.formats.codes import NF4
from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.formats.quantized import Code, Fp8Activations, QuantizedWeight
from oarlock.weights.formats.stacks import Biased, ExpertRun
from oarlock.weights.formats.weight import Weight

_LOGIT_DEVIATION = 1.5
_FP8_DEVIATION = 64.0
_MIXTURE_EMBEDDING_DEVIATION, _POST_NORM_GAIN = 8.0, 0.1

RECIPES: dict[RandomFormat, Recipe | None] = {
    "bf16": None,
    "int4": Recipe(Code.UINT4, 128),
    "int4-zeros": Recipe(Code.UINT4, 128, zeros=True),
    "int4-act-order": Recipe(Code.UINT4, 128, act_order=True),
    "int8": Recipe(Code.UINT8, 128),
    "nf4": NORMAL_FLOAT4,
    "affine4": Recipe(Code.UINT4, 64, offsets=True),
    "affine8": Recipe(Code.UINT8, 64, offsets=True),
    "fp8": Recipe(Code.E4M3, PER_CHANNEL, torch.float32, activations=Fp8Activations("token")),
    "fp8-block": Recipe(Code.E4M3, 128, torch.float32, activations=Fp8Activations("group")),
    "fp8-e5m2": Recipe(Code.E5M2, PER_CHANNEL, torch.float32),
    "mxfp4": MXFP4,
    "mxfp8": MXFP8,
    "nvfp4": NVFP4,
}
Recipes = Callable[[str], Recipe | None]  # Each module's, or None for a dense one.


def projections_in(spec: ModelSpec, weight_format: RandomFormat) -> Recipes:
    """A mixture of experts in MXFP4 has only its routed experts so, as gpt-oss does."""
    others = weight_format != "mxfp4" or not spec.blocks(ExpertsSpec)
    return lambda module: (
        RECIPES[weight_format] if ".experts." in module or (others and _is_projection(spec, module)) else None
    )


def _is_projection(spec: ModelSpec, module: str) -> bool:
    return module in spec.modules and spec.modules[module].quantized


class RandomSource:
    """Each tensor is drawn whole, from its name, and then cut, so that every rank count runs the same model."""

    def __init__(self, spec: ModelSpec, device: torch.device, recipes: Recipes) -> None:
        self._spec, self._device, self._recipes = spec, device, recipes
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        # Random layers make all tokens look alike, and so pick the same few experts. In a mixture, each token's
        # embedding is therefore made to outweigh what they add to it.
        self._mixes = bool(spec.blocks(ExpertsSpec))
        self._post_norms = tuple({f".{block.post_norm}.weight" for block in spec.all_blocks if block.post_norm})

    def vector(self, spec: VectorSpec) -> Tensor:
        usual = 0 if spec.name.endswith("bias") else 1 - (self._spec.norm_offset if "norm" in spec.name else 0)
        mean = usual if spec.mean is None else spec.mean
        values = self._draws(spec.name).normal((spec.length, *spec.shape), spec.deviation, mean)
        if self._mixes and spec.name.endswith(self._post_norms):
            values = (values + self._spec.norm_offset) * _POST_NORM_GAIN - self._spec.norm_offset
        values = values if spec.part is None else values[spec.part.start : spec.part.stop].clone()
        return values.float() if spec.float32 else values

    def integers(self, spec: VectorSpec) -> Tensor:
        return torch.zeros(spec.length, dtype=torch.int64, device=self._device)

    def linear(self, module_name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        draws, part = self._draws(module_name), Part(module_name, shape, rows, columns)
        projection = _is_projection(self._spec, module_name)
        if (recipe := self._recipes(module_name)) is None:
            if module_name == EMBEDDING and self._mixes and not self._spec.tied_head:
                return draws.dense(part, _MIXTURE_EMBEDDING_DEVIATION * shape[1] ** 0.5)
            return draws.dense(part, 1 if projection else _LOGIT_DEVIATION)
        # Projections that read the same input share an act-order, as they do in real checkpoints.
        input_id = self._spec.modules[module_name].input_id if projection else None
        return draws.quantized(recipe, part, order_seed=_seed(f"{module_name.rpartition('.')[0]}.{input_id}"))

    def experts(self, stack: StackSpec) -> list[ExpertRun]:
        return [ExpertRun(*(self._of_every_expert(stack, linear) for linear in stack.linears().values()))]

    def _of_every_expert(self, stack: StackSpec, linear: LinearSpec) -> Biased:
        name, (outputs, inputs), (rows, columns) = f"{stack.module}.0.{linear.name}", linear.shape, linear.part
        held = range(stack.held.start * outputs, stack.held.stop * outputs)
        draws, part = self._draws(name), Part(name, (stack.count * outputs, inputs), held, columns)

        def cut(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, 0, (-1, outputs))[:, rows.start : rows.stop].flatten(0, 1)

        recipe, order_seed = self._recipes(name), _seed(f"{stack.module}.{linear.input_id}")
        weight = draws.dense(part, 1) if recipe is None else draws.quantized(recipe, part, order_seed)
        bias = cut(self.vector(VectorSpec(f"{name}.bias", part.shape[0], held))) if linear.bias else None
        return Biased(weight.map_rows(cut), bias)

    def reorders(self, experts_module: str) -> bool:
        recipe = self._recipes(f"{experts_module}.0.down_proj")
        return recipe is not None and recipe.act_order

    def kv_scales(self, attention_module: str) -> tuple[float, float]:
        return 1.0, 1.0

    def likeness(self, layer: int) -> Hashable:
        if self._device.type != "meta":
            return layer
        blocks, hidden = self._spec.layers[layer], self._spec.hidden
        names = [linear.name for block in blocks for linear in block.linears(hidden, Shard()).values()]
        stacks = [block.stack(hidden, Shard()) for block in blocks if isinstance(block, ExpertsSpec)]
        names += (f"{stack.module}.0.{linear.name}" for stack in stacks for linear in stack.linears().values())
        return tuple(self._recipes(layer_prefix(layer) + name) for name in names)

    def check_all_used(self) -> None:
        """There are no files, so nothing is left over."""

    def close(self) -> None:
        """There are no files to close."""

    def _draws(self, name: str) -> "Draws":
        generator = torch.Generator("cpu" if self._device.type == "meta" else self._device)
        return Draws(generator.manual_seed(_seed(name)), self._device, self._dtype)


def _code_deviation(recipe: Recipe) -> float:
    if recipe.table is not None:
        return pstdev(recipe.table)
    return float(2**recipe.code.bits / 12**0.5) if recipe.code.is_integer else _FP8_DEVIATION


def _seed(name: str) -> int:
    return zlib.crc32(name.encode())


@dataclass(frozen=True, slots=True)
class Draws:
    """Weights of deviation near columns^-0.5, from one generator."""

    generator: torch.Generator
    device: torch.device
    dtype: torch.dtype

    def normal(self, shape: tuple[int, ...], deviation: float, mean: float = 0) -> Tensor:
        values = torch.empty(shape, dtype=self.dtype, device=self.device)
        return values.normal_(mean, deviation, generator=self.generator)

    def dense(self, part: Part, gain: float) -> DenseWeight:
        values, rows, columns = self.normal(part.shape, gain / part.shape[1] ** 0.5), part.rows, part.columns
        cut = values[rows.start : rows.stop, columns.start : columns.stop]
        return DenseWeight(values if cut.shape == values.shape else cut.clone(memory_format=torch.contiguous_format))

    def quantized(self, recipe: Recipe, part: Part, order_seed: int) -> QuantizedWeight:
        (rows, columns), code = part.shape, recipe.code
        group_of = shuffled_groups(columns, recipe.group, order_seed) if recipe.act_order else None
        grid = Grid(part, self.device, recipe.group, group_of)
        shape, middle = (rows, grid.all_groups), 2 ** (code.bits - 1)
        size = 1 / columns**0.5 / _code_deviation(recipe)
        spread, row_scales = grid.take_groups(self.normal(shape, 0.1, mean=1)).float(), None
        if code.is_integer or recipe.table is NF4:
            # These codes do not average to zero, so scales of one sign would push every output one way.
            spread = spread.copysign(grid.take_groups(self.normal(shape, 1)))
        if recipe.scale_type == torch.uint8:
            scales = (127 + log2(size) + 4 * (spread - 1)).round().to(torch.uint8)
        elif recipe.scale_type == torch.float8_e4m3fn:
            scales = (spread * _FP8_DEVIATION).to(recipe.scale_type)
            row_scales = spread.new_full((len(part.rows),), size / _FP8_DEVIATION)
        else:
            scales = (spread * size).to(recipe.scale_type or self.dtype)
        return grid.weight(
            code,
            grid.take_codes(self._codes(code, rows, columns), code.bits),
            scales,
            zeros=grid.take_groups(self._bytes(shape, middle - 2, middle + 2)) if recipe.zeros else None,
            offsets=scales * (0.5 - middle) if recipe.offsets else None,
            row_scales=row_scales,
            table=recipe.table,
            activations=recipe.activations,
        )

    def _codes(self, code: Code, rows: int, columns: int) -> Tensor:
        if code not in (Code.E4M3, Code.E5M2):
            return self._bytes((rows, ceil_div(columns * code.bits, 8)), 0, 256)
        values = self.normal((rows, columns), _FP8_DEVIATION).clamp_(-448, 448)
        return values.to(torch.float8_e4m3fn if code is Code.E4M3 else torch.float8_e5m2)

    def _bytes(self, shape: tuple[int, int], low: int, stop: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self.device).random_(low, stop, generator=self.generator)
