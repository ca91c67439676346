"""Reads what drafts for a model: the head in its checkpoint, or the folder that --draft names."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from oarlock.core.errors import CheckpointError, StartupError
from oarlock.core.files import read_json
from oarlock.core.settings import Count
from oarlock.models.blocks.attention import AttentionSpec
from oarlock.models.checks import check_draft
from oarlock.models.draft_heads import DFlashSpec, DraftHeadSpec, Eagle3Spec
from oarlock.models.families.family import Family, Natural
from oarlock.models.families.llama import Llama
from oarlock.models.families.qwen3 import Qwen3
from oarlock.models.fields import parse, unsupported
from oarlock.models.names import module_names, spellings
from oarlock.models.spec import ModelSpec
from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.shards import open_tensors

_DFLASH, _EAGLE3 = "DFlash", "EAGLE-3"
# By a part of the name of an architecture or a model type. The first that matches counts.
_KINDS = {
    "dflash": _DFLASH,
    "dspark": "DSpark",
    "domino": "Domino",
    "peagle": "P-EAGLE",
    "eagle3": _EAGLE3,
    "eagle": "EAGLE-1 or EAGLE-2",
    "medusa": "Medusa",
    "assistant": "Gemma's assistant",
}
_LAYERS: dict[str, type[Family]] = {"llama": Llama, "qwen3": Qwen3}

_LayerIds = Annotated[list[int], Meta(min_length=1, max_length=8)]


class _Identity(Struct):
    model_type: str | None = None
    architectures: list[str] | None = None
    speculators_model_type: str | None = None
    draft_vocab_size: int | None = None


class _TapKeys(Struct):
    eagle_aux_hidden_state_layer_ids: _LayerIds | None = None


class _Eagle3Keys(_TapKeys):
    transformer_layer_config: dict[str, Any] | None = None  # Only speculators has it.
    eagle_config: _TapKeys | None = None  # Only SpecForge has it.
    draft_vocab_size: Count | None = None
    target_hidden_size: Count | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool | None = None


class _DFlashConfig(Struct):
    mask_token_id: Natural
    target_layer_ids: _LayerIds
    projector_type: None = None  # Its successors set these.
    shift_label: bool = False


class _DFlashKeys(Struct):
    dflash_config: _DFlashConfig
    block_size: Annotated[int, Meta(ge=2)]
    num_target_layers: Count


def head_kind(folder: Path) -> str | None:
    """By its config.json, or None for a model. It refuses a kind that cannot be run."""
    if not (path := folder / "config.json").exists():
        return None
    keys = parse(read_json(path), _Identity, str(path))
    names = " ".join(filter(None, (keys.speculators_model_type, keys.model_type, *(keys.architectures or ())))).lower()
    kind = next((kind for part, kind in _KINDS.items() if part in names), keys.speculators_model_type)
    if kind == _DFLASH and keys.speculators_model_type:
        kind = "DFlash as speculators writes it"
    if kind not in (None, _DFLASH, _EAGLE3):
        raise CheckpointError(f"{path} describes a draft head of a kind that is not supported: {kind}")
    return kind or (_EAGLE3 if keys.draft_vocab_size else None)  # EAGLE-3's authors call theirs a Llama.


def read_draft(folder: Path, target: ModelSpec) -> ModelSpec | DraftHeadSpec:
    """It refuses one that does not suit the target."""
    kind = head_kind(folder)
    draft = (_read_dflash if kind == _DFLASH else _read_eagle3)(folder, target) if kind else read_spec(folder)
    check_draft(target, layers_of(draft))
    return draft


def layers_of(draft: ModelSpec | DraftHeadSpec) -> ModelSpec:
    return draft if isinstance(draft, ModelSpec) else draft.model


def holds_head(folder: Path, head: DraftHeadSpec) -> bool:
    return not _modules(folder).isdisjoint(spellings(head.projection))


def _modules(folder: Path) -> set[str]:
    """With the tensors that belong to none."""
    with ExitStack() as stack:
        tensors = open_tensors(folder, "np", stack)
        return module_names(tensors).union(tensors)


def _read_eagle3(folder: Path, target: ModelSpec) -> Eagle3Spec:
    values, where = read_json(path := folder / "config.json"), str(path)
    keys, modules, depth = parse(values, _Eagle3Keys, where), _modules(folder), len(target.layers)
    if keys.transformer_layer_config is None:
        if keys.norm_output is False:  # To SpecForge this means that the logits have no norm before them.
            raise unsupported(where, "norm_output", False, [True])
        model, norm_output = _layer(values, "llama", target, where), False
        outputs = keys.eagle_config.eagle_aux_hidden_state_layer_ids if keys.eagle_config else None
        taps = outputs and [layer + 1 for layer in outputs]
    else:
        model = _layer(keys.transformer_layer_config, "qwen3", target, f"{where}: transformer_layer_config")
        taps, norm_output = keys.eagle_aux_hidden_state_layer_ids, bool(keys.norm_output)
    taps = taps or [2, depth // 2, depth - 3]
    _check_equal("a hidden size", keys.target_hidden_size or target.hidden, target.hidden)
    _check_fit(model, taps, target)
    draft_vocab_size = keys.draft_vocab_size or model.vocab_size
    prefix = "midlayer." if "midlayer" in modules else "layers.0."
    return Eagle3Spec(
        model,
        "fc",
        f"{prefix}hidden_norm",
        "norm",
        f"{prefix}input_layernorm",
        prefix,
        tuple(taps),
        draft_vocab_size,
        reduced="d2t" in modules or draft_vocab_size != model.vocab_size,
        own_embedding="embed_tokens" in modules,
        norm_before_residual=keys.norm_before_residual,
        norm_before_fc=keys.norm_before_fc,
        fc_norm=keys.fc_norm,
        norm_output=norm_output,
    )


def _read_dflash(folder: Path, target: ModelSpec) -> DFlashSpec:
    values, where = read_json(path := folder / "config.json"), str(path)
    keys, model = parse(values, _DFlashKeys, where), parse(values, Qwen3, where).spec(target.dtype, where)
    config, taps = keys.dflash_config, [layer + 1 for layer in keys.dflash_config.target_layer_ids]
    _check_equal("a depth", keys.num_target_layers, len(target.layers))
    _check_fit(model, taps, target)
    if config.shift_label:
        raise unsupported(where, "shift_label", True, [False])
    if config.mask_token_id >= target.vocab_size:
        raise CheckpointError(f"{where}: mask_token_id {config.mask_token_id} is outside the vocabulary")
    layers = []
    for attention, mlp in model.layers:
        assert isinstance(attention, AttentionSpec)
        if attention.window:
            raise CheckpointError(f"{where}: a DFlash head with a sliding window is not supported")
        layers.append((replace(attention, bidirectional=True), mlp))
    model = replace(model, layers=tuple(layers))
    return DFlashSpec(model, "fc", "hidden_norm", "norm", tuple(taps), keys.block_size, config.mask_token_id)


def _check_fit(head: ModelSpec, taps: list[int], target: ModelSpec) -> None:
    _check_equal("a hidden size", head.hidden, target.hidden)
    _check_equal("a vocabulary", head.vocab_size, target.vocab_size)
    if not 0 <= min(taps) <= max(taps) <= (depth := len(target.layers)):
        raise StartupError(f"--draft is a head that reads hidden states after {taps} layers, and the model has {depth}")


def _check_equal(name: str, theirs: int, ours: int) -> None:
    if theirs != ours:
        raise StartupError(f"--draft is a head for a model with {name} of {theirs}, and this one has {ours}")


def _layer(values: dict[str, Any], usual_type: str, target: ModelSpec, where: str) -> ModelSpec:
    if not isinstance(model_type := values.get("model_type", usual_type), str) or model_type not in _LAYERS:
        raise unsupported(where, "model_type", model_type, _LAYERS)
    model = parse(values, _LAYERS[model_type], where).spec(target.dtype, where)
    if len(model.layers) > 1:
        raise unsupported(where, "num_hidden_layers", len(model.layers), [1])
    attention, mlp = model.layers[0]
    return replace(model, layers=((replace(attention, norm=None), mlp),), tied_head=False)
