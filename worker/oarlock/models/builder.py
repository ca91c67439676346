"""Builds one rank's decoder, of any family, from its spec and a source of weights."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from msgspec import structs

from oarlock.kernels.buffers import Region
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.block import BlockSpec
from oarlock.models.blocks.delta_net import DeltaNetSpec
from oarlock.models.blocks.experts import ExpertsSpec, NormedExpertsSpec
from oarlock.models.blocks.latent import LatentAttentionSpec
from oarlock.models.blocks.layer_inputs import LayerInputMixerSpec
from oarlock.models.blocks.mlp import MlpSpec
from oarlock.models.decoder import Decoder
from oarlock.models.draft_heads import DFlashSpec, DraftHeadSpec, Eagle3Spec, PairedHeadSpec
from oarlock.models.layers.attention import Attention
from oarlock.models.layers.block import Block
from oarlock.models.layers.context import RankContext
from oarlock.models.layers.delta_net import DeltaNet
from oarlock.models.layers.dflash import DFlashHead
from oarlock.models.layers.draft_heads import DraftHead
from oarlock.models.layers.experts import MixtureOfExperts, NormedExperts
from oarlock.models.layers.latent import LatentAttention
from oarlock.models.layers.layer_inputs import LayerInputMixer, LayerInputs
from oarlock.models.layers.loader import Loader
from oarlock.models.layers.mlp import Mlp
from oarlock.models.layers.paired_heads import Eagle3Head, MtpHead
from oarlock.models.layers.residual import InputNorm, PostNorm, ReduceAddNorm
from oarlock.models.layers.vocabulary import Embedding, Head
from oarlock.models.spec import HEAD, ModelSpec
from oarlock.weights.sources.source import WeightSource

_BLOCKS: dict[type[BlockSpec], Callable[[Any, Loader], Block]] = {
    AttentionSpec: Attention,
    DeltaNetSpec: DeltaNet,
    ExpertsSpec: MixtureOfExperts,
    NormedExpertsSpec: NormedExperts,
    LatentAttentionSpec: LatentAttention,
    LayerInputMixerSpec: LayerInputMixer,
    MlpSpec: Mlp,
}


def build_decoder(
    context: RankContext, spec: ModelSpec, source: WeightSource, on_layer: Callable[[int], None]
) -> Decoder:
    loader = Loader.for_model(context, spec, source)
    embedding, head = _vocabulary(loader)
    layer_inputs = LayerInputs(loader) if spec.layer_inputs else None
    blocks: list[Block] = []
    post_norms: list[PostNorm] = []
    built: dict[Hashable, list[tuple[Block, PostNorm]]] = {}
    for index, layer in enumerate(spec.layers):
        if (kind := (layer, source.likeness(index))) not in built:
            built[kind] = [_build_block(each, loader.for_block(index, each)) for each in layer]
        blocks += (block for block, _ in built[kind])
        post_norms += (post_norm for _, post_norm in built[kind])
        on_layer(index + 1)
    next_norms = [*(block.norm for block in blocks[1:]), InputNorm(loader.norm("norm"), deferrable=True)]
    updates = [
        ReduceAddNorm(context, block_spec.replicated, post_norm, next_norm)
        for block_spec, post_norm, next_norm in zip(spec.all_blocks, post_norms, next_norms, strict=True)
    ]
    source.check_all_used()
    for region in (Region.RESIDUAL, Region.NORMED, Region.DELTA):
        context.reserve(region, spec.hidden)
    context.buffers.allocate()
    return Decoder(context, spec, loader.kv_cache, embedding, layer_inputs, blocks, updates, head)


def build_draft_head(target: Decoder, spec: DraftHeadSpec, source: WeightSource) -> DraftHead:
    settings = structs.replace(target.context.settings, lora=(), lora_folder=None, decode_weights=None)
    loader = Loader.for_model(replace(target.context, settings=settings), spec.model, source)
    blocks: list[Block] = []
    if not isinstance(spec, PairedHeadSpec):
        assert isinstance(spec, DFlashSpec)
        for index, layer in enumerate(spec.model.layers):
            blocks += (_build_block(block, loader.for_block(index, block))[0] for block in layer)
        return DFlashHead(spec, loader, blocks, target.embedding, target.head, target.spec)
    for block in spec.model.all_blocks:
        ours = replace(loader.for_block(0, block), prefix=spec.prefix)
        if isinstance(spec, Eagle3Spec) and isinstance(block, AttentionSpec):
            wide = {role: replace(ours.linears[role], inputs=2 * spec.model.hidden) for role in block.projected}
            ours = replace(ours, linears=ours.linears | wide)
        blocks.append(_build_block(block, ours)[0])
    if isinstance(spec, Eagle3Spec):
        return Eagle3Head(spec, loader, blocks, target.embedding.unscaled(), target.spec)
    return MtpHead(spec, loader, blocks, target.embedding, target.head)


def _build_block(spec: BlockSpec, loader: Loader) -> tuple[Block, PostNorm]:
    return _BLOCKS[type(spec)](spec, loader), loader.post_norm()


def _vocabulary(loader: Loader) -> tuple[Embedding, Head]:
    context, spec, table = loader.context, loader.model, loader.linear("embedding")
    weights = replace(table, name=HEAD) if spec.tied_head else loader.linear("head")
    head = Head(context, weights, spec.vocab_size, spec.logit_softcap)
    return Embedding(context, table, spec.embedding_scale, head.projection.matrix if spec.tied_head else None), head
