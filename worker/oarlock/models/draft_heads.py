"""What a draft head computes: one layer, which reads a position's hidden state and the token after it."""

from dataclasses import dataclass, replace

from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.blocks.delta_net import DeltaNetSpec
from oarlock.models.blocks.experts import ExpertsSpec
from oarlock.models.blocks.latent import LatentAttentionSpec
from oarlock.models.spec import ModelSpec, layer_prefix


@dataclass(frozen=True)
class DraftHeadSpec:
    """Names are the checkpoint's own."""

    model: ModelSpec  # Of its one layer: attention, and then an MLP or experts.
    prefix: str  # Of that layer's tensors.
    projection: str
    embedding_norm: str
    hidden_norm: str
    final_norm: str


@dataclass(frozen=True)
class MtpSpec(DraftHeadSpec):
    """Multi-token prediction. The layer's input is projection(embedding, hidden state), of the norms of both.

    The hidden state is the target's after its final norm, and from the second draft token on the head's own.
    """


@dataclass(frozen=True)
class Eagle3Spec(DraftHeadSpec):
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
        prefix = layer_prefix(len(spec.layers))
        return MtpSpec(model, prefix, *(prefix + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")))
    if spec.blocks(DeltaNetSpec):
        names = "layers.0.", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        return MtpSpec(model, *(f"mtp.{name}" for name in names))
    return None
