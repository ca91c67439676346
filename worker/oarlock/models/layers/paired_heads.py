"""Heads of one layer, whose row at a position pairs the hidden state there with the *next* token."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Activations
from oarlock.kernels.state import Carry, StepShape
from oarlock.models.draft_heads import Eagle3Spec, PairedHeadSpec
from oarlock.models.layers.attention import Attention
from oarlock.models.layers.block import Block
from oarlock.models.layers.draft_heads import DraftHead, blocks_before, load_norm
from oarlock.models.layers.latent import LatentAttention
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.residual import InputNorm, PostNorm, ReduceAddNorm
from oarlock.models.layers.vocabulary import Embedding, Head, ReducedHead
from oarlock.models.spec import HEAD, ModelSpec
from oarlock.models.tensors import LinearSpec, VectorSpec


class PairedHead(DraftHead):
    lm_head: Head | ReducedHead
    _carries: Region  # Which of the layer's outputs the next draft token is made from.

    def __init__(
        self, spec: PairedHeadSpec, loader: Loader, blocks: Sequence[Block], embedding: Embedding, inputs: int
    ) -> None:
        super().__init__(spec, loader, blocks, inputs)
        context, (attention, self._mlp) = loader.context, blocks
        assert isinstance(attention, Attention | LatentAttention)
        self._attention, self._embedding = attention, embedding
        self._embedding_norm = load_norm(loader, spec.embedding_norm, self._hidden)
        norms = self._mlp.norm, InputNorm(self._final_norm)
        self._updates = [ReduceAddNorm(context, False, PostNorm(), norm) for norm in norms]
        self._carried = torch.zeros(context.limits.slots, self._hidden, dtype=context.ops.dtype, device=loader.device)

    def follow(self, shape: StepShape) -> None:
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


class MtpHead(PairedHead):
    _carries = Region.NORMED

    def __init__(
        self, spec: PairedHeadSpec, loader: Loader, blocks: Sequence[Block], embedding: Embedding, lm_head: Head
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


class Eagle3Head(PairedHead):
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
        self._taps = blocks_before(target, spec.taps)
        self._tap_norms = [load_norm(loader, f"fc_norm.{index}", hidden) for index in range(taps) if spec.fc_norm]
        self._input_norm = load_norm(loader, "input_norm", taps * hidden) if spec.norm_before_fc else None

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
