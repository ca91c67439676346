"""Gemma 4's small embedding for each layer, and the block that mixes it in. Every rank computes all of both."""

from dataclasses import replace

from torch import Tensor

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import VEC8, Activations, MatmulInput, ResidualUpdate
from oarlock.kernels.state import StepShape
from oarlock.models.blocks.layer_inputs import LayerInputMixerSpec
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.parallel import ColumnParallel, RowParallel
from oarlock.models.layers.residual import BlockOutput
from oarlock.models.layers.vocabulary import Embedding


class LayerInputs:
    """Each is the mean, at equal variance, of a looked-up part and a normed projection of the token's embedding."""

    def __init__(self, loader: Loader) -> None:
        self._context = context = loader.context
        norm = loader.norm("layer_norm")
        self._layers, self._width = len(loader.model.layers), len(norm.gain)
        # The projection is divided by the root of its width first, which the norm undoes but for its epsilon.
        self._norm = replace(norm, eps=norm.eps * loader.model.hidden)
        self.embedding = Embedding(context, loader.linear("layer_embedding"), self._width**0.5)
        self.projection = ColumnParallel.of(context, [loader.linear("layer_projection")])
        context.reserve(Region.LAYER_INPUTS, self._layers * self._width)

    def __call__(self, embedded: Tensor, step: StepShape) -> None:
        inputs = self._context.scratch(Region.LAYER_INPUTS, step.tokens * self._layers, self._width)
        self.embedding(inputs.view(step.tokens, -1))
        projected = self.projection(Activations(embedded), step).view(-1, self._width)
        self._context.ops.add_norm(inputs, ResidualUpdate(projected, self._norm, 0.5**0.5), None, inputs)


class LayerInputMixer:
    """output(activation(gate(x)) * this layer's input)"""

    def __init__(self, spec: LayerInputMixerSpec, loader: Loader) -> None:
        self._context = context = loader.context
        self._spec, self._layer, self._layers = spec, loader.layer, len(loader.model.layers)
        self._gate = ColumnParallel.of(context, [loader.linear("gate")])
        self._output = RowParallel(context, loader.linear("output"))
        self.norm = loader.input_norm()
        self.projections = [*self._gate.projections, self._output.projection]
        context.reserve(Region.MIXED, spec.width)

    def __call__(self, x: MatmulInput, step: StepShape) -> BlockOutput:
        context, spec = self._context, self._spec
        gate = self._gate(x, step)
        ours = context.scratch(Region.LAYER_INPUTS, step.tokens, self._layers, spec.width)[:, self._layer]
        mixed = context.scratch(Region.MIXED, *gate.shape)
        context.ops.activate(gate.unflatten(1, (-1, VEC8)), ours.unflatten(1, (-1, VEC8)), spec.activation, mixed)
        return self._output(Activations(mixed), step)
