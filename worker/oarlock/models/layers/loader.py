"""Reads one rank's part of the tensors that a spec lists."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from oarlock.kernels.operands import Norm
from oarlock.models.blocks.block import BlockSpec
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.kv_cache import KvCache
from oarlock.models.layers.linear import Linear
from oarlock.models.layers.residual import InputNorm, PostNorm
from oarlock.models.layers.rope import rope_angles
from oarlock.models.rope import RopeSpec
from oarlock.models.spec import ModelSpec, layer_prefix
from oarlock.models.tensors import Linears, LinearSpec, Vectors, VectorSpec
from oarlock.weights.sources.source import WeightSource


def make_norm(gain: Tensor, eps: float) -> Norm:
    return Norm(gain, eps, max(_number(gain.abs().max()), torch.finfo(torch.float32).eps))


def _number(tensor: Tensor) -> float:
    return 1.0 if tensor.is_meta else float(tensor)


@dataclass(frozen=True, slots=True)
class Loader:
    """All that a block is built from. It asks for each tensor by its role, and so can read only those of its spec."""

    context: RankContext
    model: ModelSpec
    source: WeightSource
    kv_cache: KvCache
    rope_angles: Callable[[RopeSpec], Tensor]  # Blocks with equal RoPE get one table.
    linears: Linears
    vectors: Vectors
    layer: int = 0
    prefix: str = ""

    @classmethod
    def for_model(cls, context: RankContext, model: ModelSpec, source: WeightSource) -> "Loader":
        """Of the tensors outside the layers."""
        angles = cache(lambda rope: rope_angles(rope, context.limits.max_context, context.buffers.device))
        return cls(
            context, model, source, KvCache(context, model), angles, model.linears(context.shard), model.vectors()
        )

    def for_block(self, layer: int, spec: BlockSpec) -> "Loader":
        hidden, shard = self.model.hidden, self.context.shard
        linears, vectors = spec.linears(hidden, shard), spec.vectors(hidden, shard)
        return replace(self, linears=linears, vectors=vectors, layer=layer, prefix=layer_prefix(layer))

    @property
    def device(self) -> torch.device:
        return self.context.buffers.device

    def linear(self, role: str) -> Linear:
        return self.named(self.linears[role].under(self.prefix))

    def named(self, spec: LinearSpec) -> Linear:
        rows, columns = spec.part
        weight = self.source.linear(spec.name, spec.shape, rows, columns)
        bias = self.source.vector(VectorSpec(f"{spec.name}.bias", spec.outputs, rows)) if spec.bias else None
        # Where ranks split the columns their results are added, so only the first has the bias.
        bias = bias if columns.start == 0 else None
        return Linear(spec.name, rows, columns, weight, bias, spec.adaptable, exact=spec.router)

    def vector(self, role: str) -> Tensor:
        spec = self.vectors[role]
        return self.source.vector(replace(spec, name=self.prefix + spec.name))

    def kv_scales(self, layer: int, module: str) -> tuple[float, float]:
        """A 16-bit cache needs none."""
        prefix = self.prefix if layer == self.layer else layer_prefix(layer)
        return self.source.kv_scales(prefix + module) if self.context.settings.fp8_kv else (1.0, 1.0)

    def norm(self, role: str) -> Norm:
        return make_norm(self.vector(role).float() + self.model.norm_offset, self.model.norm_eps)

    def input_norm(self) -> InputNorm:
        return InputNorm(self.norm("norm") if "norm" in self.vectors else None)

    def post_norm(self) -> PostNorm:
        norm = self.norm("post_norm") if "post_norm" in self.vectors else None
        return PostNorm(norm, _number(self.vector("scalar")) if "scalar" in self.vectors else 1.0)
