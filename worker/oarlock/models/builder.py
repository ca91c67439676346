"""Builds one rank's decoder, of any family, from a spec and the tensors that transformers names for it."""

from collections.abc import Callable
from dataclasses import replace

from oarlock.kernels.buffers import Region
from oarlock.kernels.operands import Heads, Norm
from oarlock.models.decoder import Decoder
from oarlock.models.layers.attention import Attention
from oarlock.models.layers.block import Block
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.kv_cache import KvCache
from oarlock.models.layers.layer_inputs import LayerInputMixer, LayerInputs
from oarlock.models.layers.loader import make_norm, read_number
from oarlock.models.layers.mlp import Mlp
from oarlock.models.layers.parallel import PostNorm
from oarlock.models.layers.projection import Linear
from oarlock.models.layers.rope import rope_angles
from oarlock.models.layers.vocabulary import Embedding, Head
from oarlock.models.names import EMBEDDING, HEAD
from oarlock.models.spec import LayerInputSpec, ModelSpec
from oarlock.weights.sources.source import WeightSource


def build_decoder(
    context: RankContext, spec: ModelSpec, source: WeightSource, on_layer: Callable[[int], None]
) -> Decoder:
    builder = _Builder(context, spec, source)
    embedding, head = builder.vocabulary()
    inputs = builder.layer_inputs(spec.layer_inputs) if spec.layer_inputs else None
    blocks: list[Block] = []
    for index in range(len(spec.layers)):
        blocks += builder.layer(index, inputs)
        on_layer(index + 1)
    decoder = Decoder(context, spec, builder.kv_cache, embedding, inputs, blocks, builder.norm("model.norm"), head)
    source.check_all_used()
    for region in (Region.RESIDUAL, Region.NORMED, Region.DELTA):
        context.reserve(region, spec.hidden)
    context.buffers.allocate()
    return decoder


def _elements(heads: range, dim: int) -> range:
    return range(heads.start * dim, heads.stop * dim)


class _Builder:
    def __init__(self, context: RankContext, spec: ModelSpec, source: WeightSource) -> None:
        self._context, self._spec, self._source = context, spec, source
        self.kv_cache = KvCache(context)
        ropes = {layer.attention.rope for layer in spec.layers}
        self._angles = {rope: rope_angles(rope, context.limits.max_context, context.buffers.device) for rope in ropes}

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self._source.vector(f"{name}.weight", width or self._spec.hidden)
        return make_norm(weight.float() + self._spec.norm_offset, self._spec.norm_eps)

    def vocabulary(self) -> tuple[Embedding, Head]:
        context, spec = self._context, self._spec
        ids = context.shard.width(spec.vocab_size)
        table = self._outputs(EMBEDDING, spec.vocab_size, ids)
        weights = replace(table, name=HEAD) if spec.tied_head else self._outputs(HEAD, spec.vocab_size, ids)
        head = Head(context, weights, spec.vocab_size, spec.logit_softcap)
        return Embedding(context, table, spec.embedding_scale, head.projection.matrix if spec.tied_head else None), head

    def layer_inputs(self, spec: LayerInputSpec) -> LayerInputs:
        name, width = "model.embed_tokens_per_layer", len(self._spec.layers) * spec.width
        ids = self._context.shard.width(spec.vocab_size)
        table = Linear(name, ids, range(width), self._source.linear(name, (spec.vocab_size, width), ids, range(width)))
        projection = self._outputs("model.per_layer_model_projection", width, range(width))
        return LayerInputs(self._context, table, projection, self.norm("model.per_layer_projection_norm", spec.width))

    def layer(self, index: int, inputs: LayerInputs | None) -> list[Block]:
        spec, prefix = self._spec, f"model.layers.{index}"

        def norm(name: str) -> Norm:
            return self.norm(f"{prefix}.{name}")

        scale = read_number(self._source.vector(f"{prefix}.layer_scalar", 1)) if spec.layer_scalars else 1.0
        mlp_norm, after_attention, after_mlp = norm("post_attention_layernorm"), None, None
        if spec.output_norms:
            after_attention, after_mlp = mlp_norm, norm("post_feedforward_layernorm")
            mlp_norm = norm("pre_feedforward_layernorm")
        blocks: list[Block] = [
            self._attention(index, f"{prefix}.self_attn", norm("input_layernorm"), PostNorm(after_attention)),
            self._mlp(index, f"{prefix}.mlp", mlp_norm, PostNorm(after_mlp, 1.0 if inputs else scale)),
        ]
        if inputs and spec.layer_inputs:
            width, post_norm = spec.layer_inputs.width, PostNorm(norm("post_per_layer_input_norm"), scale)
            gate = self._outputs(f"{prefix}.per_layer_input_gate", width, range(width))
            output = self._inputs(f"{prefix}.per_layer_projection", width, range(width))
            activation = spec.layer_inputs.activation
            blocks.append(LayerInputMixer(self._context, inputs, index, activation, gate, output, post_norm))
        return blocks

    def _attention(self, index: int, prefix: str, norm: Norm, post_norm: PostNorm) -> Attention:
        spec = self._spec.layers[index].attention
        shard = self._context.shard.heads(spec)
        kinds = [
            ("q", spec.query_heads, shard.queries, spec.key_dim),
            ("k", spec.kv_heads, shard.kv, spec.key_dim),
            ("v", spec.kv_heads, shard.kv, spec.value_dim),
        ][: 1 if spec.kv_layer is not None else 2 if spec.keys_as_values else 3]
        inputs = [
            self._outputs(f"{prefix}.{name}_proj", total * dim, _elements(ours, dim), spec.bias)
            for name, total, ours, dim in kinds
        ]
        gains = [self.norm(f"{prefix}.{name}_norm", dim).gain for name, _, _, dim in kinds[:2] if spec.head_norms]
        heads = Heads(spec, shard, self._angles[spec.rope], self._spec.norm_eps, *gains)
        columns = _elements(shard.queries, spec.value_dim)
        output = self._inputs(f"{prefix}.o_proj", spec.query_heads * spec.value_dim, columns, spec.output_bias)
        return Attention(self._context, self.kv_cache, index, heads, norm, inputs, output, post_norm)

    def _mlp(self, index: int, prefix: str, norm: Norm, post_norm: PostNorm) -> Mlp:
        spec = self._spec.layers[index].mlp
        ours = self._context.shard.width(spec.intermediate)
        gate, up = (
            self._outputs(f"{prefix}.{name}_proj", spec.intermediate, ours, spec.bias) for name in ("gate", "up")
        )
        down = self._inputs(f"{prefix}.down_proj", spec.intermediate, ours, spec.bias)
        return Mlp(self._context, spec.activation, norm, gate, up, down, post_norm)

    def _outputs(self, name: str, total: int, rows: range, bias: bool = False) -> Linear:
        """Some rows of a module that reads the hidden state."""
        columns = range(self._spec.hidden)
        weight = self._source.linear(name, (total, len(columns)), rows, columns)
        return Linear(name, rows, columns, weight, self._source.vector(f"{name}.bias", total, rows) if bias else None)

    def _inputs(self, name: str, total: int, columns: range, bias: bool = False) -> Linear:
        """Some columns of a module that writes the hidden state. The ranks' results are added, so one has the bias."""
        rows = range(self._spec.hidden)
        weight = self._source.linear(name, (len(rows), total), rows, columns)
        offsets = self._source.vector(f"{name}.bias", len(rows)) if bias else None
        return Linear(name, rows, columns, weight, offsets if columns.start == 0 else None)
