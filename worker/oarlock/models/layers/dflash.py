"""DFlash: one pass fills in a block of masked tokens, which see each other and keys made from the target's states."""

from collections.abc import Sequence

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Activations, MatmulInput
from oarlock.kernels.state import Purpose, StepShape
from oarlock.models.draft_heads import DFlashSpec
from oarlock.models.layers.attention import Attention
from oarlock.models.layers.block import Block
from oarlock.models.layers.draft_heads import DraftHead, blocks_before
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.residual import InputNorm, PostNorm, ReduceAddNorm
from oarlock.models.layers.vocabulary import Embedding, Head
from oarlock.models.spec import ModelSpec


class DFlashHead(DraftHead):
    def __init__(
        self,
        spec: DFlashSpec,
        loader: Loader,
        blocks: Sequence[Block],
        embedding: Embedding,
        lm_head: Head,
        target: ModelSpec,
    ) -> None:
        super().__init__(spec, loader, blocks, inputs=len(spec.taps))
        self.spec = spec
        self._blocks, self._embedding, self._lm_head = blocks, embedding, lm_head
        self._taps = blocks_before(target, spec.taps)
        norms = *(block.norm for block in blocks[1:]), InputNorm(self._final_norm, deferrable=True)
        self._updates = [ReduceAddNorm(loader.context, False, PostNorm(), norm) for norm in norms]

    def follow(self, shape: StepShape) -> None:
        hidden = self._rows(Region.DELTA, shape)
        self._projection(Activations(self._rows(Region.JOINED, shape, len(self._taps))), shape, hidden)
        x = self._context.ops.add_norm(hidden, None, self._hidden_norm, self._rows(Region.NORMED, shape))
        for block in self._blocks:
            if isinstance(block, Attention):
                block.append(x, shape)

    def draft(self, shape: StepShape, token_limit: int) -> None:
        """A segment of the verify step to come is a block."""
        ops, residual = self._context.ops, self._rows(Region.RESIDUAL, shape)
        ops.begin_step(shape)
        self._embedding(residual)
        x: MatmulInput = ops.add_norm(residual, None, self._blocks[0].norm.norm, self._rows(Region.NORMED, shape))
        for block, reduce_add_norm in zip(self._blocks, self._updates, strict=True):
            x = reduce_add_norm(block(x, shape), residual, shape)
        self._lm_head(x, shape._replace(purpose=Purpose.DRAFT), token_limit)
