"""The weights in a checkpoint's files."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from oarlock.models.names import is_unused, module_names, stored_module
from oarlock.models.spec import EMBEDDING, HEAD, ModelSpec, layer_prefix
from oarlock.models.tensors import StackSpec, StoredModule, VectorSpec
from oarlock.weights.dialects.choose import choose_dialect
from oarlock.weights.dialects.dialect import Part
from oarlock.weights.formats.dense import DenseWeight
from oarlock.weights.formats.stacks import ExpertRun
from oarlock.weights.formats.weight import Weight
from oarlock.weights.quantization import read_quantization
from oarlock.weights.sources.stored_experts import StoredExperts
from oarlock.weights.sources.tensors import FLOATS, INTEGERS, Tensors

_LAYERS = "model.layers"
_KV_SCALES = (
    "{0}_scale",
    "attn.{0}_scale",
    "{0}_proj.{0}_scale",
    "qkv_proj.{0}_scale",
    "kv_scale",
    "{0}_proj.output_scale",
)
_RENAMED = {".block_sparse_moe": ".mlp", _LAYERS: "model.blocks"}  # As transformers 5 can save Mixtral, and Kimi K2.5.


class StoredSource:
    def __init__(self, folder: Path, spec: ModelSpec, device: torch.device) -> None:
        self._spec = spec
        quantization = read_quantization(folder)
        self._dialect = None if quantization is None else choose_dialect(quantization)
        self._tensors = Tensors(folder, device, getattr(torch, spec.dtype))
        self._modules = module_names(self._tensors.unread)
        self._planned: set[Hashable] = set()
        self._experts: dict[str, StoredExperts] = {}  # Of the model's layers, and of a draft head's.

    def vector(self, spec: VectorSpec) -> Tensor:
        module, _, leaf = spec.name.rpartition(".")
        stored = self._find(module)
        rows = stored.rows(range(spec.length) if spec.part is None else spec.part)
        values = self._tensors.read(
            f"{stored.name}.{leaf}", FLOATS, (stored.fused_rows or spec.length, *spec.shape), rows
        )
        return values.to(torch.float32 if spec.float32 else self._tensors.dtype)

    def integers(self, spec: VectorSpec) -> Tensor:
        return self._tensors.read(spec.name, INTEGERS, (spec.length,))

    def linear(self, module_name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        tied = self._spec.tied_head and module_name in (EMBEDDING, HEAD)  # Then it may be saved under either name.
        stored = self._find(EMBEDDING, HEAD) if tied else self._find(module_name)
        part = Part(stored.name, (stored.fused_rows or shape[0], shape[1]), stored.rows(rows), columns)
        router = module_name in self._spec.modules and self._spec.modules[module_name].router
        return self._read(self._tensors, part, keep_float32=router)

    def experts(self, stack: StackSpec) -> list[ExpertRun]:
        parent, _, within = stack.module.partition(".layers.")
        if parent not in self._experts:
            self._experts[parent] = StoredExperts(self._tensors, self._find(f"{parent}.layers").name, self._read)
        return self._experts[parent].read(stack, int(within.partition(".")[0]))

    def reorders(self, experts_module: str) -> bool:
        recipe = self._dialect.recipe(f"{experts_module}.0.down_proj") if self._dialect else None
        return recipe is not None and recipe.act_order

    def likeness(self, layer: int) -> Hashable:
        """The names, dtypes and shapes of its tensors. An act-order's values decide the padding of a shard too."""
        if self._tensors.device.type != "meta" or self.reorders(f"{layer_prefix(layer)}mlp.experts"):
            return layer
        names = self._by_layer[str(layer)]
        headers = frozenset((within, self._tensors.header(name)) for within, name in names.items())
        if headers in self._planned:
            self._tensors.skip(*names.values())
        self._planned.add(headers)
        return headers

    @cached_property
    def _by_layer(self) -> dict[str, dict[str, str]]:
        """Each layer's tensors, by their names within it."""
        body, layers = f"{self._find(_LAYERS).name}.", defaultdict[str, dict[str, str]](dict)
        for name in self._tensors.unread:
            if name.startswith(body):
                layer, _, within = name.removeprefix(body).partition(".")
                layers[layer][within] = name
        return layers

    def kv_scales(self, attention_module: str) -> tuple[float, float]:
        module = self._find(attention_module).name
        return self._kv_scale(module, "k"), self._kv_scale(module, "v")

    def _kv_scale(self, module: str, role: str) -> float:
        """Of scales for each head the largest serves all, since E4M3 is as precise at any size."""
        names = (f"{module}.{leaf.format(role)}" for leaf in _KV_SCALES)
        if (name := next(filter(self._tensors.__contains__, names), None)) is None:
            return 1.0
        if self._tensors.is_blank(scales := self._tensors.view(name, FLOATS)):
            return 1.0
        if not (scales.numel() and 0 < float(scales.max()) < float("inf")):
            raise self._tensors.error(name, "is not a positive number")
        return float(scales.max())

    def _read(self, tensors: Tensors, part: Part, keep_float32: bool = False) -> Weight:
        dialect, dense = self._dialect, f"{part.module}.weight"
        if dialect is not None:  # Any module may have been left dense.
            markers = [f"{part.module}.{marker}" for marker in dialect.markers]
            if any(marker in tensors for marker in markers):
                return dialect.read(tensors, part)
            if not tensors.holds(dense, FLOATS, part.shape):
                raise tensors.error(
                    " or ".join(markers), f"is missing, and so is a 16-bit {dense} of {list(part.shape)}"
                )
        values = tensors.read(dense, FLOATS, part.shape, part.rows, part.columns)
        return DenseWeight(values if keep_float32 and values.dtype == torch.float32 else values.to(tensors.dtype))

    def check_all_used(self) -> None:
        for name in sorted(self._tensors.unread):
            if not is_unused(self._spec, name) and not self._is_zero_bias(name):
                raise self._tensors.error(name, "has no place in the model that config.json describes")

    def close(self) -> None:
        self._tensors.close()

    def _find(self, *names: str) -> StoredModule:
        """The first that is stored. Failing that, the first name as it is, for an error to quote."""
        names += tuple(name.replace(old, new) for name in names for old, new in _RENAMED.items() if old in name)
        found = (stored_module(self._spec, name, self._modules.__contains__) for name in names)
        return next(filter(None, found), StoredModule(names[0]))

    def _is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ saves one for every projection."""
        return name.endswith(".bias") and not self._tensors.view(name, FLOATS).any()
