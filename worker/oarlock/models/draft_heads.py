"""What a draft head computes from its target's hidden states."""

from dataclasses import dataclass, replace

from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.delta_net import DeltaNetSpec
from oarlock.models.blocks.experts import ExpertsSpec
from oarlock.models.blocks.latent import LatentAttentionSpec
from oarlock.models.spec import ModelSpec, layer_prefix


@dataclass(frozen=True)
class DraftHeadSpec:
    """Names are the checkpoint's own."""

    model: ModelSpec  # Of its layers: attention, and then an MLP or experts.
    projection: str
    hidden_norm: str
    final_norm: str


@dataclass(frozen=True)
class DFlashSpec(DraftHeadSpec):
    """Every layer makes the context's keys and values from hidden_norm(projection(taps))."""

    taps: tuple[int, ...]  # The target's residual is read after so many layers.
    block_size: int  # At most: the latest token, and a mask for each draft token.
    mask_id: int


@dataclass(frozen=True)
class PairedHeadSpec(DraftHeadSpec):
    """One layer, which reads a position's hidden state and the token after it."""

    embedding_norm: str
    prefix: str  # Of the layer's tensors.


@dataclass(frozen=True)
class MtpSpec(PairedHeadSpec):
    """Multi-token prediction. The layer's input is projection(embedding, hidden state), of the norms of both.

    The hidden state is the target's after its final norm, and from the second draft token on the head's own.
    """


@dataclass(frozen=True)
class Eagle3Spec(PairedHeadSpec):
    """The hidden state is projection(taps), and then the head's own. Attention reads it beside the embedding."""

    taps: tuple[int, ...]  # The target's residual is read after so many layers.
    draft_vocab_size: int
    reduced: bool = False  # `d2t` has the distance from each of its ids to the target's.
    own_embedding: bool = False
    norm_before_residual: bool = False  # The residual begins as the normed hidden state.
    norm_before_fc: bool = False  # There is a norm across all taps,
    fc_norm: bool = False  # or one for each.
    norm_output: bool = False  # The head's own hidden state is taken after its final norm.


def built_in_head(spec: ModelSpec) -> MtpSpec | None:
    """The one that the family publishes, which a checkpoint may lack. Of several layers, only the first is used."""
    attention = [block for block in spec.all_blocks if isinstance(block, AttentionSpec | LatentAttentionSpec)]
    if not attention:
        return None
    model = replace(spec, layers=((attention[-1], (spec.blocks(ExpertsSpec) or spec.all_blocks)[-1]),))
    if spec.draft_layers:
        names = "eh_proj", "hnorm", "shared_head.norm", "enorm", ""
        return MtpSpec(model, *(layer_prefix(len(spec.layers)) + name for name in names))
    if spec.blocks(DeltaNetSpec):
        names = "fc", "pre_fc_norm_hidden", "norm", "pre_fc_norm_embedding", "layers.0."
        return MtpSpec(model, *(f"mtp.{name}" for name in names))
    return None
