"""What all draft heads share. Each uses its target's scratch memory and back end, and has KV in the same pages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Matrix, Norm
from oarlock.kernels.state import StepShape
from oarlock.models.draft_heads import DraftHeadSpec
from oarlock.models.layers.block import Block
from oarlock.models.layers.experts import MixtureOfExperts
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.projection import Projection
from oarlock.models.spec import ModelSpec
from oarlock.models.tensors import LinearSpec, norm_weight


class DraftHead(ABC):
    def __init__(self, spec: DraftHeadSpec, loader: Loader, blocks: Sequence[Block], inputs: int) -> None:
        """The projection takes so many hidden states."""
        self._context = context = loader.context
        self._hidden = hidden = spec.model.hidden
        self._projection = Projection(context, [loader.named(LinearSpec(spec.projection, hidden, inputs * hidden))])
        self._hidden_norm = load_norm(loader, spec.hidden_norm, hidden)
        self._final_norm = load_norm(loader, spec.final_norm, hidden)
        self._taps: list[int] = []  # After so many of the target's blocks, its residual goes to JOINED,
        self._tap_norms: list[Norm] = []  # through these if there are any.
        self.kv_cache = loader.kv_cache
        self.matrices: list[Matrix] = [self._projection.matrix]
        for block in blocks:
            self.matrices += (each.matrix for each in block.projections)
            if isinstance(block, MixtureOfExperts):
                self.matrices += block.experts.gate_up, block.experts.down
        context.reserve(Region.JOINED, max(2, inputs) * hidden)

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def tap(self, blocks: int, residual: Tensor) -> None:
        """The target calls it after so many of its blocks."""
        ops, shape = self._context.ops, StepShape(len(residual))
        for index in (index for index, each in enumerate(self._taps) if each == blocks):
            values, outs = residual, self._rows(Region.JOINED, shape, len(self._taps)).split(self._hidden, dim=1)
            if self._tap_norms:
                values = ops.add_norm(residual, None, self._tap_norms[index], self._rows(Region.DELTA, shape)).values
            ops.copy_rows(values, outs[index])

    @abstractmethod
    def follow(self, shape: StepShape) -> None:
        """Makes the keys and values of the step that the target has just ended, whose tokens and scratch it takes."""

    @abstractmethod
    def draft(self, shape: StepShape, token_limit: int) -> None:
        """One pass, which leaves draft tokens in the slots' histories."""

    def _rows(self, region: Region, shape: StepShape, widths: int = 1) -> Tensor:
        return self._context.scratch(region, shape.tokens, widths * self._hidden)


def blocks_before(model: ModelSpec, layers: Sequence[int]) -> list[int]:
    counts = [0, *accumulate(map(len, model.layers))]
    return [counts[layer] for layer in layers]


def load_norm(loader: Loader, module: str, width: int) -> Norm:
    return replace(loader, vectors={"norm": norm_weight(module, width)}).norm("norm")
