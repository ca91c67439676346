"""The one decoder: embed, then the blocks in turn, then the LM head and the sampler."""

from dataclasses import dataclass

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Activations, Experts, MatmulInput
from oarlock.kernels.state import Purpose, StepShape
from oarlock.models.layers.block import Block
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.draft_heads import DraftHead
from oarlock.models.layers.experts import MixtureOfExperts, NormedExperts
from oarlock.models.layers.kv_cache import KvCache
from oarlock.models.layers.layer_inputs import LayerInputs
from oarlock.models.layers.projection import Projection
from oarlock.models.layers.residual import ReduceAddNorm, plain_values
from oarlock.models.layers.vocabulary import Embedding, Head
from oarlock.models.spec import ModelSpec


@dataclass(slots=True)
class Decoder:
    context: RankContext
    spec: ModelSpec
    kv_cache: KvCache
    embedding: Embedding
    layer_inputs: LayerInputs | None
    blocks: list[Block]
    updates: list[ReduceAddNorm]  # One after each block. The last applies the final norm.
    head: Head
    draft_head: DraftHead | None = None

    @property
    def projections(self) -> list[Projection]:
        first = self.layer_inputs.projection.projections if self.layer_inputs else ()
        return [*first, *(each for block in self.blocks for each in block.projections), self.head.projection]

    @property
    def experts(self) -> list[Experts]:
        return [block.experts for block in self.blocks if isinstance(block, MixtureOfExperts | NormedExperts)]

    @property
    def weight_bytes(self) -> int:
        table = None if self.embedding.table is self.head.projection.matrix else self.embedding.table
        matrices = [table, self.layer_inputs.embedding.table if self.layer_inputs else None]
        matrices += (matrix for each in self.projections for matrix in (each.matrix, each.copy, each.draft))
        matrices += (matrix for each in self.experts for matrix in (each.gate_up, each.down))
        matrices += self.draft_head.matrices if self.draft_head else ()
        return sum(matrix.nbytes for matrix in matrices if matrix)

    @property
    def step_bytes(self) -> int:
        """The weights that a decode step of one stream reads."""
        matrices = (each.matmul(StepShape(1, decoding=True)).matrix for each in self.projections)
        return sum(matrix.step_bytes for matrix in matrices) + sum(each.step_bytes for each in self.experts)

    @property
    def draft_step_bytes(self) -> int:
        """The same for a step that drafts from smaller copies. Routed experts have none."""
        copies = sum(each.draft_bytes or each.matrix.step_bytes for each in self.projections)
        return copies + sum(each.step_bytes for each in self.experts)

    @property
    def draft_bytes(self) -> int:
        return sum(each.draft_bytes for each in self.projections)

    def add_drafts(self) -> None:
        for each in self.projections:
            each.add_draft()
        self.context.buffers.allocate()

    def step(self, shape: StepShape, token_limit: int) -> None:
        """Computes the rows in the device's state and leaves the results there. A prefill step still needs `finish`."""
        context, backend = self.context, self.context.backend
        residual = context.scratch(Region.RESIDUAL, shape.tokens, self.spec.hidden)
        normed = context.scratch(Region.NORMED, shape.tokens, self.spec.hidden)
        tap = self.draft_head.tap if self.draft_head else lambda blocks, residual: None
        backend.ops.begin_step(shape)
        self.embedding(residual)
        if self.layer_inputs:
            self.layer_inputs(residual, shape)
        x: MatmulInput = backend.ops.add_norm(residual, None, self.blocks[0].norm.norm, normed)
        for done, (block, reduce_add_norm) in enumerate(zip(self.blocks, self.updates, strict=True)):
            tap(done, residual)
            x = reduce_add_norm(block(x, shape), residual, shape)
        tap(len(self.blocks), residual)
        if shape.prefill:
            plain_values(x)  # `finish` gathers rows from them.
        elif shape.purpose is not Purpose.DRAFT_PREFILL:
            self.head(x, shape, token_limit)
        if shape.purpose is Purpose.VERIFY:
            backend.speculation.accept()

    def finish(self, shape: StepShape, token_limit: int) -> None:
        """Samples after a prefill step, for as many of its tokens as `shape` has."""
        context, backend, logits = self.context, self.context.backend, shape.tokens
        normed = context.scratch(Region.NORMED, context.limits.tokens, self.spec.hidden)
        picked = context.scratch(Region.DELTA, logits, self.spec.hidden)
        backend.ops.gather_rows(normed, backend.state.logit_tokens[:logits], picked)
        self.head(Activations(picked), shape, token_limit)
