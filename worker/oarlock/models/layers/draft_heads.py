"""Draft heads. Each shares its target's scratch memory and back end, and has its own keys and values in the same pages.

A head's row at a position pairs the hidden state there with the *next* token, and predicts the one after that.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Activations, Matrix, Norm
from oarlock.kernels.state import Carry, StepShape
from oarlock.models.draft_heads import DraftHeadSpec, Eagle3Spec
from oarlock.models.layers.attention import Attention
from oarlock.models.layers.block import Block
from oarlock.models.layers.experts import MixtureOfExperts
from oarlock.models.layers.latent import LatentAttention
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.projection import Projection
from oarlock.models.layers.residual import InputNorm, PostNorm, ReduceAddNorm
from oarlock.models.layers.vocabulary import Embedding, Head, ReducedHead
from oarlock.models.spec import HEAD, ModelSpec
from oarlock.models.tensors import LinearSpec, VectorSpec, norm_weight


class DraftHead(ABC):
    lm_head: Head | ReducedHead
    _carries: Region  # Which of the layer's outputs the next draft token is made from.

    def __init__(
        self, spec: DraftHeadSpec, loader: Loader, blocks: Sequence[Block], embedding: Embedding, inputs: int
    ) -> None:
        """The projection takes so many hidden states."""
        self._context = context = loader.context
        self._hidden = hidden = spec.model.hidden
        attention, self._mlp = blocks
        assert isinstance(attention, Attention | LatentAttention)
        self._attention, self._embedding = attention, embedding
        self._projection = Projection(context, [loader.named(LinearSpec(spec.projection, hidden, inputs * hidden))])
        names = spec.embedding_norm, spec.hidden_norm, spec.final_norm
        self._embedding_norm, self._hidden_norm, final = (_norm(loader, name, hidden) for name in names)
        self._updates = [ReduceAddNorm(context, False, PostNorm(), norm) for norm in (self._mlp.norm, InputNorm(final))]
        self._carried = torch.zeros(context.limits.slots, hidden, dtype=context.ops.dtype, device=loader.device)
        self.kv_cache = loader.kv_cache
        self.matrices: list[Matrix] = [
            each.matrix for each in (self._projection, *attention.projections, *self._mlp.projections)
        ]
        if isinstance(self._mlp, MixtureOfExperts):
            self.matrices += self._mlp.experts.gate_up, self._mlp.experts.down
        context.reserve(Region.JOINED, max(2, inputs) * hidden)

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def tap(self, blocks: int, residual: Tensor) -> None:  # noqa: B027
        """The target calls it after so many of its blocks."""

    def follow(self, shape: StepShape) -> None:
        """Makes the keys and values of the step that the target has just ended, whose tokens and scratch it takes."""
        hidden = self._rows(Region.DELTA, shape)
        self._read_target(shape, hidden)
        self._context.backend.speculation.carry_hidden(hidden, self._carried, Carry.AFTER_STEP)
        self._attention.append(self._attention_input(hidden, shape), shape)

    def draft(self, shape: StepShape, token_limit: int) -> None:
        """Draws one more draft token for each segment."""
        backend, hidden = self._context.backend, self._rows(Region.DELTA, shape)
        residual = self._rows(Region.RESIDUAL, shape)
        backend.ops.begin_step(shape)
        backend.speculation.carry_hidden(hidden, self._carried, Carry.LOAD)
        x = self._updates[0](self._attention(self._attention_input(hidden, shape), shape), residual, shape)
        x = self._updates[1](self._mlp(x, shape), residual, shape)
        backend.speculation.carry_hidden(self._rows(self._carries, shape), self._carried, Carry.SAVE)
        self.lm_head(x, shape, token_limit)

    @abstractmethod
    def _read_target(self, shape: StepShape, out: Tensor) -> None:
        """The hidden states of the target's step, as the head takes them."""

    @abstractmethod
    def _attention_input(self, hidden: Tensor, shape: StepShape) -> Activations:
        """It begins the residual too."""

    def _join(self, hidden: Tensor, shape: StepShape) -> Activations:
        """The norms of the embedding and of the hidden state, side by side. The second is left in NORMED too."""
        ops, joined = self._context.ops, self._rows(Region.JOINED, shape, 2)
        embedded, normed = self._rows(Region.RESIDUAL, shape), self._rows(Region.NORMED, shape)
        self._embedding(embedded)
        sides = (embedded, self._embedding_norm), (hidden, self._hidden_norm)
        for (values, norm), out in zip(sides, joined.chunk(2, dim=1), strict=True):
            ops.copy_rows(ops.add_norm(values, None, norm, normed).values, out)
        return Activations(joined)

    def _rows(self, region: Region, shape: StepShape, widths: int = 1) -> Tensor:
        return self._context.scratch(region, shape.tokens, widths * self._hidden)


class MtpHead(DraftHead):
    _carries = Region.NORMED

    def __init__(
        self, spec: DraftHeadSpec, loader: Loader, blocks: Sequence[Block], embedding: Embedding, lm_head: Head
    ) -> None:
        super().__init__(spec, loader, blocks, embedding, inputs=2)
        self.lm_head = lm_head
        self._target_norm = loader.norm("norm")

    def _read_target(self, shape: StepShape, out: Tensor) -> None:
        self._context.ops.add_norm(self._rows(Region.RESIDUAL, shape), None, self._target_norm, out)

    def _attention_input(self, hidden: Tensor, shape: StepShape) -> Activations:
        residual = self._rows(Region.RESIDUAL, shape)
        self._projection(self._join(hidden, shape), shape, residual)
        return self._context.ops.add_norm(residual, None, self._attention.norm.norm, self._rows(Region.NORMED, shape))


class Eagle3Head(DraftHead):
    def __init__(
        self, spec: Eagle3Spec, loader: Loader, blocks: Sequence[Block], embedding: Embedding, target: ModelSpec
    ) -> None:
        context, hidden, size, taps = loader.context, spec.model.hidden, spec.draft_vocab_size, len(spec.taps)
        super().__init__(spec, loader, blocks, embedding, inputs=taps)
        if spec.own_embedding:
            self._embedding = Embedding(context, loader.linear("embedding"), 1.0)
            self.matrices.append(self._embedding.table)
        ids = torch.arange(size, device=loader.device)
        if spec.reduced:
            ids += loader.source.integers(VectorSpec("d2t", size))
        weight = loader.named(LinearSpec(HEAD, size, hidden))
        self.lm_head = ReducedHead(context, weight, ids, target.vocab_size)
        self.matrices.append(self.lm_head.projection.matrix)
        self._carries = Region.NORMED if spec.norm_output else Region.RESIDUAL
        self._norm_before_residual = spec.norm_before_residual
        blocks_before = [0, *accumulate(map(len, target.layers))]
        self._taps = [blocks_before[layers] for layers in spec.taps]
        self._tap_norms = [_norm(loader, f"fc_norm.{index}", hidden) for index in range(taps) if spec.fc_norm]
        self._input_norm = _norm(loader, "input_norm", taps * hidden) if spec.norm_before_fc else None

    def tap(self, blocks: int, residual: Tensor) -> None:
        ops, shape = self._context.ops, StepShape(len(residual))
        for index in (index for index, each in enumerate(self._taps) if each == blocks):
            values, outs = residual, self._rows(Region.JOINED, shape, len(self._taps)).split(self._hidden, dim=1)
            if self._tap_norms:
                values = ops.add_norm(residual, None, self._tap_norms[index], self._rows(Region.DELTA, shape)).values
            ops.copy_rows(values, outs[index])

    def _read_target(self, shape: StepShape, out: Tensor) -> None:
        taps = self._rows(Region.JOINED, shape, len(self._taps))
        if self._input_norm:
            self._context.ops.add_norm(taps, None, self._input_norm, taps)
        self._projection(Activations(taps), shape, out)

    def _attention_input(self, hidden: Tensor, shape: StepShape) -> Activations:
        joined = self._join(hidden, shape)
        first = self._rows(Region.NORMED, shape) if self._norm_before_residual else hidden
        self._context.ops.copy_rows(first, self._rows(Region.RESIDUAL, shape))
        return joined


def _norm(loader: Loader, module: str, width: int) -> Norm:
    return replace(loader, vectors={"norm": norm_weight(module, width)}).norm("norm")
