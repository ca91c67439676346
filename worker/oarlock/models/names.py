"""Maps the names that the decoder asks for, those of a transformers text model, to the names in a checkpoint."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from oarlock.models.spec import ModelSpec

T = TypeVar("T")

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

# Multimodal checkpoints nest the text model, each generation of tools in its own way.
_BODY_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_HEAD_PREFIXES = ("", "language_model.")

_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(self_attn|mlp)\.(\w+)")
_OTHER_MODALITY = re.compile(
    r"(model\.)?(vision_tower|vision_embedder|embed_vision|multi_modal_projector|audio_tower|embed_audio)\."
)
# Calibration for a quantized KV cache, which has no bearing on the weights.
_KV_CACHE_SCALE = re.compile(r"\.self_attn\.(\w+\.)?(q|k|v|kv|prob|output)_(scale|zero_point)$")
_KEYS_OR_VALUES = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


@dataclass(frozen=True, slots=True)
class StoredModule:
    name: str
    first_row: int = 0
    fused_rows: int | None = None  # The rows of the stored module, where it stacks several projections.

    def rows(self, part: range) -> range:
        return range(self.first_row + part.start, self.first_row + part.stop)


def module_names(tensor_names: Iterable[str]) -> set[str]:
    """Every module that holds one of the tensors, at any depth."""
    return {name[:end] for name in tensor_names for end, character in enumerate(name) if character == "."}


def spellings(module: str) -> list[str]:
    """Every name of the module, the given one first. A configuration and its tensors may use different ones."""
    prefixes = _HEAD_PREFIXES if module.endswith(HEAD) else _BODY_PREFIXES
    bare = module.removeprefix(max(filter(module.startswith, prefixes), key=len))
    return [module, *(prefix + bare for prefix in prefixes)]


def setting_of(module: str, by_name: Mapping[str, T]) -> T | None:
    return next((by_name[name] for name in spellings(module) if name in by_name), None)


def is_embedding(module: str) -> bool:
    return "embed_tokens" in module


def projection_shapes(spec: ModelSpec) -> Iterator[tuple[str, int, int]]:
    """The name, outputs and inputs of each projection that the model has."""
    for index, layer in enumerate(spec.layers):
        heads, hidden, intermediate = layer.attention, spec.hidden, layer.mlp.intermediate
        shapes = {
            "self_attn.q_proj": (heads.query_heads * heads.key_dim, hidden),
            "self_attn.o_proj": (hidden, heads.query_heads * heads.value_dim),
            "mlp.gate_proj": (intermediate, hidden),
            "mlp.up_proj": (intermediate, hidden),
            "mlp.down_proj": (hidden, intermediate),
        }
        if heads.kv_layer is None:
            shapes["self_attn.k_proj"] = (heads.kv_heads * heads.key_dim, hidden)
            if not heads.keys_as_values:
                shapes["self_attn.v_proj"] = (heads.kv_heads * heads.value_dim, hidden)
        for name, shape in shapes.items():
            yield f"model.layers.{index}.{name}", *shape


def stored_module(spec: ModelSpec, name: str, exists: Callable[[str], bool]) -> StoredModule | None:
    """`exists` says whether the checkpoint has a module of some name."""
    for candidate in [StoredModule(name), *_fused(spec, name)]:
        for stored in filter(exists, spellings(candidate.name)):
            return StoredModule(stored, candidate.first_row, candidate.fused_rows)
    return None


def is_other_modality(name: str) -> bool:
    return _OTHER_MODALITY.match(name) is not None


def is_unused(spec: ModelSpec, tensor_name: str) -> bool:
    """Whether the tensor cannot change the text model's output, whatever it holds."""
    if is_other_modality(tensor_name) or ".rotary_emb." in tensor_name or _KV_CACHE_SCALE.search(tensor_name):
        return True
    match = _KEYS_OR_VALUES.search(tensor_name)
    if match is None or int(match[1]) >= len(spec.layers):
        return False
    return spec.layers[int(match[1])].attention.kv_layer is not None


def _fused(spec: ModelSpec, name: str) -> list[StoredModule]:
    """Where Phi-3 keeps the projection."""
    match = _IN_LAYER.fullmatch(name)
    if match is None or int(match[1]) >= len(spec.layers):
        return []
    layer = spec.layers[int(match[1])]
    heads = layer.attention
    stacks = {
        "qkv_proj": {
            "q_proj": heads.query_heads * heads.key_dim,
            "k_proj": heads.kv_heads * heads.key_dim,
            "v_proj": heads.kv_heads * heads.value_dim,
        },
        "gate_up_proj": {"gate_proj": layer.mlp.intermediate, "up_proj": layer.mlp.intermediate},
    }
    for stack, members in stacks.items():
        if match[3] in members:
            heights = list(members.values())
            first_row = sum(heights[: list(members).index(match[3])])
            return [StoredModule(name.removesuffix(match[3]) + stack, first_row, sum(heights))]
    return []
