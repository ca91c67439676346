"""The one decoder: embed, then attention and MLP in turn, then the head and the sampler."""

from collections.abc import Sequence
from dataclasses import dataclass

from oarlock.kernels.backend import Activations, KvPages, Matrix, Norm
from oarlock.kernels.buffers import Region
from oarlock.kernels.state import StepShape
from oarlock.layers.attention import Attention
from oarlock.layers.context import RankContext
from oarlock.layers.mlp import Mlp
from oarlock.layers.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp


@dataclass(frozen=True, slots=True)
class Decoder:
    context: RankContext
    vocabulary: Vocabulary
    layers: list[Layer]
    final_norm: Norm

    @property
    def matrices(self) -> list[Matrix]:
        """The weights that every step reads in full."""
        blocks = [block for layer in self.layers for block in (layer.attention.matrices, layer.mlp.matrices)]
        return [*(matrix for block in blocks for matrix in block), self.vocabulary.head]

    def step(self, shape: StepShape, pool: Sequence[KvPages], token_limit: int) -> None:
        """Computes the rows in the device's state and leaves the results there."""
        context, backend = self.context, self.context.backend
        hidden = len(self.final_norm.gain)
        residual = context.scratch(Region.RESIDUAL, shape.tokens, hidden)
        backend.begin_step(shape)
        self.vocabulary.embed(backend.state.tokens[: shape.tokens, 0], residual)

        # Each block ends with the next one's norm, so that a kernel can do both.
        norms = [*(layer.attention_norm for layer in self.layers), self.final_norm]
        x = Activations(context.scratch(Region.NORMED, shape.tokens, hidden))
        backend.add_norm(residual, None, norms[0], x.values)
        for layer, pages, next_norm in zip(self.layers, pool, norms[1:], strict=True):
            x = layer.attention(x, residual, layer.mlp_norm, shape, pages)
            x = layer.mlp(x, residual, next_norm)

        if shape.logits == 0:
            return
        if shape.gathered_logits is not None:
            picked = context.scratch(Region.DELTA, shape.logits, hidden)
            backend.gather_rows(x.values, backend.state.logit_tokens[: shape.logits], 0, picked)
            x = Activations(picked)
        backend.sample(self.vocabulary.logits(x), token_limit)
