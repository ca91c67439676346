"""Maps the names that specs list, those of a transformers text model, to the names in a checkpoint."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from oarlock.models.spec import HEAD, ModelSpec
from oarlock.models.tensors import StoredModule

T = TypeVar("T")

# Multimodal checkpoints nest the text model, each generation of tools in its own way.
_BODY_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_HEAD_PREFIXES = ("", "language_model.")

_IN_LAYER = re.compile(r"layers\.(\d+)\.(.+)")
_OTHER_MODALITY = re.compile(r"(model\.)?(language_model\.)?\w*(vision|visual|image|audio|projector|connector)")
_DRAFT_HEAD = re.compile(r"(model\.|language_model\.)*mtp\.|t2d$|verifier_(norm|lm_head)\.")  # Or for training one.
# Calibration for a quantized KV cache, which has no bearing on the weights.
_KV_CACHE_SCALE = re.compile(r"\.self_attn\.(\w+\.)?(q|k|v|kv|prob|output)_(scale|zero_point)$")


def module_names(tensor_names: Iterable[str]) -> set[str]:
    """Every module that holds one of the tensors, at any depth."""
    modules: set[str] = set()
    for name in tensor_names:
        while (name := name.rpartition(".")[0]) and name not in modules:
            modules.add(name)
    return modules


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
    """The name, outputs and inputs of each module that LoRA may adapt."""
    return ((each.name, each.outputs, each.inputs) for each in spec.modules.values() if each.adaptable)


def stored_module(spec: ModelSpec, name: str, exists: Callable[[str], bool]) -> StoredModule | None:
    """`exists` says whether the checkpoint has a module of some name."""
    linear = spec.modules.get(name)
    for candidate in filter(None, (StoredModule(name), linear.fused if linear else None)):
        for stored in filter(exists, spellings(candidate.name)):
            return replace(candidate, name=stored)
    return None


def is_unused(spec: ModelSpec, tensor_name: str) -> bool:
    """Whether the tensor cannot change the text model's output, whatever it holds."""
    if _OTHER_MODALITY.match(tensor_name) or _DRAFT_HEAD.match(tensor_name):
        return True
    if ".rotary_emb." in tensor_name or _KV_CACHE_SCALE.search(tensor_name):
        return True
    match = _IN_LAYER.search(tensor_name)
    if match is None:
        return False
    if int(match[1]) >= len(spec.layers):
        return int(match[1]) < len(spec.layers) + spec.draft_layers
    unused = (module for block in spec.layers[int(match[1])] for module in block.unused_modules())
    return any(match[2].startswith(f"{module}.") for module in unused)
