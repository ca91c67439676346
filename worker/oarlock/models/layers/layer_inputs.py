"""Gemma 4's small embedding for each layer, and the block that mixes it in. Every rank computes all of both."""

from dataclasses import replace

from torch import Tensor

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import VEC8, Activations, MatmulInput, Norm, ResidualUpdate
from oarlock.kernels.state import StepShape
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.parallel import ColumnParallel, PostNorm, RowParallel
from oarlock.models.layers.projection import Linear, Projection
from oarlock.models.layers.vocabulary import Embedding
from oarlock.models.spec import Activation


class LayerInputs:
    """Each is the mean, at equal variance, of a looked-up part and a normed projection of the token's embedding."""

    def __init__(self, context: RankContext, table: Linear, projection: Linear, norm: Norm) -> None:
        self._context = context
        self._width = len(norm.gain)
        self._layers = len(projection.rows) // self._width
        # The projection is divided by the root of its width first, which the norm undoes but for its epsilon.
        self._norm = replace(norm, eps=norm.eps * len(projection.columns))
        self.embedding = Embedding(context, table, self._width**0.5)
        self.projection = ColumnParallel(context, [Projection(context, [projection], adaptable=False)])
        context.reserve(Region.LAYER_INPUTS, len(projection.rows))

    def values(self, tokens: int) -> Tensor:
        return self._context.scratch(Region.LAYER_INPUTS, tokens, self._layers, self._width)

    def compute(self, embedded: Tensor, step: StepShape) -> None:
        values = self.values(step.tokens)
        self.embedding(values.flatten(1))
        projected = self.projection(Activations(embedded), step).view(-1, self._width)
        values = values.flatten(0, 1)
        self._context.ops.add_norm(values, ResidualUpdate(projected, self._norm, 0.5**0.5), None, values)


class LayerInputMixer:
    norm = None

    def __init__(
        self,
        context: RankContext,
        inputs: LayerInputs,
        layer: int,
        activation: Activation,
        gate: Linear,
        output: Linear,
        post_norm: PostNorm,
    ) -> None:
        self._context = context
        self._inputs = inputs
        self._layer = layer
        self._activation = activation
        self.projections = [Projection(context, [part], adaptable=False) for part in (gate, output)]
        self._gate = ColumnParallel(context, self.projections[:1])
        self._output = RowParallel(context, self.projections[1], post_norm, split=False)
        context.reserve(Region.MIXED, len(gate.rows))

    def __call__(self, x: MatmulInput, residual: Tensor, next_norm: Norm | None, step: StepShape) -> MatmulInput:
        gate, own = self._gate(x, step), self._inputs.values(step.tokens)[:, self._layer]
        mixed = self._context.scratch(Region.MIXED, *gate.shape)
        self._context.ops.activate(gate.unflatten(1, (-1, VEC8)), own.unflatten(1, (-1, VEC8)), self._activation, mixed)
        return self._output(Activations(mixed), residual, next_norm, step)
