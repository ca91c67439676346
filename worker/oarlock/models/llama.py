"""Builds one rank's decoder from the tensors of a Llama checkpoint."""

from collections.abc import Callable

from torch import Tensor

from oarlock.checkpoint.source import WeightSource
from oarlock.core.spec import AttentionSpec, MlpSpec, ModelSpec
from oarlock.kernels.backend import Heads, Norm
from oarlock.layers.attention import Attention, rope_angles
from oarlock.layers.context import RankContext, make_norm
from oarlock.layers.linear import read_inputs, read_outputs
from oarlock.layers.mlp import Mlp
from oarlock.layers.vocabulary import Vocabulary
from oarlock.models.decoder import Decoder, Layer


def load_decoder(
    context: RankContext, spec: ModelSpec, source: WeightSource, on_layer: Callable[[int], None]
) -> Decoder:
    def norm(name: str) -> Norm:
        return make_norm(source.vector(f"{name}.weight", spec.hidden), spec.norm_eps)

    positions = context.backend.state.limits.max_context
    ropes = {layer.attention.rope for layer in spec.layers}
    angles = {rope: rope_angles(rope, positions, context.buffers.device) for rope in ropes}
    vocabulary = _load_vocabulary(context, spec, source)
    layers = []
    for index, layer in enumerate(spec.layers):
        prefix = f"model.layers.{index}"
        table = angles[layer.attention.rope]
        attention = _load_attention(context, layer.attention, spec.hidden, table, source, f"{prefix}.self_attn")
        mlp = _load_mlp(context, layer.mlp, spec.hidden, source, f"{prefix}.mlp")
        layers.append(
            Layer(norm(f"{prefix}.input_layernorm"), attention, norm(f"{prefix}.post_attention_layernorm"), mlp)
        )
        on_layer(index + 1)
    decoder = Decoder(context, vocabulary, layers, norm("model.norm"))
    source.check_all_used()
    return decoder


def _load_vocabulary(context: RankContext, spec: ModelSpec, source: WeightSource) -> Vocabulary:
    part = ((spec.vocab_size, spec.hidden), context.shard.width(spec.vocab_size), range(spec.hidden))
    head = None if spec.tied_head else source.linear("lm_head", *part)
    return Vocabulary(context, spec.vocab_size, source.linear("model.embed_tokens", *part), head)


def _load_attention(
    context: RankContext, spec: AttentionSpec, hidden: int, angles: Tensor, source: WeightSource, prefix: str
) -> Attention:
    shard = context.shard.heads(spec)
    qkv = [
        read_outputs(source, f"{prefix}.{name}_proj", (total * dim, hidden), _elements(ours, dim), spec.bias)
        for name, total, ours, dim in (
            ("q", spec.query_heads, shard.queries, spec.key_dim),
            ("k", spec.kv_heads, shard.kv, spec.key_dim),
            ("v", spec.kv_heads, shard.kv, spec.value_dim),
        )
    ]
    shape, columns = (hidden, spec.query_heads * spec.value_dim), _elements(shard.queries, spec.value_dim)
    output = read_inputs(source, f"{prefix}.o_proj", shape, columns, spec.bias)
    return Attention(context, Heads(spec, shard, angles), qkv, output)


def _load_mlp(context: RankContext, spec: MlpSpec, hidden: int, source: WeightSource, prefix: str) -> Mlp:
    ours = context.shard.width(spec.intermediate)
    gate, up = (
        read_outputs(source, f"{prefix}.{name}_proj", (spec.intermediate, hidden), ours, spec.bias)
        for name in ("gate", "up")
    )
    down = read_inputs(source, f"{prefix}.down_proj", (hidden, spec.intermediate), ours, spec.bias)
    return Mlp(context, spec, gate, up, down)


def _elements(heads: range, dim: int) -> range:
    return range(heads.start * dim, heads.stop * dim)
