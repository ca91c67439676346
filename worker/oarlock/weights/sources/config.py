"""Reads config.json into a ModelSpec, without torch and without reading a weight."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import Struct

from oarlock.core.errors import CheckpointError
from oarlock.core.files import read_json
from oarlock.models.blocks.delta_net import DeltaNetSpec
from oarlock.models.families.family import Family
from oarlock.models.families.registry import families_by_model_type
from oarlock.models.fields import parse, refuse_features, unsupported
from oarlock.models.names import module_names, stored_module
from oarlock.models.spec import EMBEDDING, FINAL_NORM, HEAD, DType, ModelSpec
from oarlock.weights.quantization import read_quantization
from oarlock.weights.sources.shards import has_weights, open_tensors

_DTYPES: dict[str, DType | None] = {"bfloat16": "bfloat16", "float16": "float16", "float32": None}
_GENERATORS = ("ForConditionalGeneration", "ForCausalLM")  # Other wrappers classify or embed.
_INDEXER = {"index_topk": "a sparse indexer"}
# Each is refused, unless the family has a field for it.
_FEATURES = {
    "enable_moe_block": "a mixture of experts",
    **_INDEXER,
    "rope_interleaved": "interleaved RoPE",
    "rope_traditional": "interleaved RoPE",
    "sliding_window": "a sliding window in this family",
    "attention_chunk_size": "chunked attention",
    "use_bidirectional_attention": "bidirectional attention",
    "attn_logit_softcapping": "soft-capping in this family",
    "final_logit_softcapping": "soft-capping in this family",
    "per_layer_config": "a configuration for each layer in this family",
    "hidden_size_per_layer_input": "an embedding for each layer in this family",
}


class _Header(Struct):
    model_type: str | None = None
    architectures: list[str] | None = None
    text_config: dict[str, Any] | None = None
    is_causal: bool = True
    dtype: str | None = None
    torch_dtype: str | None = None  # The older name of dtype.


def read_spec(folder: Path) -> ModelSpec:
    spec = read_config(folder)
    if not has_weights(folder):
        return spec
    with ExitStack() as stack:
        tensors = open_tensors(folder, "np", stack)
        exists = module_names(tensors).__contains__
        norm = stored_module(spec, FINAL_NORM, exists)
        if norm and (weight := tensors.get(f"{norm.name}.weight")) is not None and weight.get_dtype() == "F16":
            spec = read_config(folder, undeclared_dtype="float16")
        conv = next((tensors[name] for name in tensors if name.endswith(".linear_attn.conv1d.weight")), None)
        if conv is not None and conv.get_shape()[-1:] == [1]:
            spec = _as_mlx_converts_it(spec)
    # transformers uses a saved head that differs from the embedding, and one that does not gives the same logits.
    both_saved = all(stored_module(spec, name, exists) for name in (EMBEDDING, HEAD))
    return replace(spec, tied_head=False) if both_saved else spec


def _as_mlx_converts_it(spec: ModelSpec) -> ModelSpec:
    """It transposes Gated DeltaNet's convolutions, and that is the only sign that it also added 1 to the norms."""
    layers = tuple(
        tuple(replace(block, channels_last=True) if isinstance(block, DeltaNetSpec) else block for block in layer)
        for layer in spec.layers
    )
    return replace(spec, layers=layers, norm_offset=0.0) if layers != spec.layers else spec


def read_config(folder: Path, undeclared_dtype: DType = "bfloat16") -> ModelSpec:
    """The spec as config.json alone has it."""
    path = folder / "config.json"
    if not path.exists() and (folder / "adapter_config.json").exists():
        raise CheckpointError(f"{folder} holds an adapter, not a model")
    values, where = read_json(path), str(path)
    header = parse(values, _Header, where)
    refuse_features(values, _INDEXER, where)  # A plainer reason than its model_type.
    family, dtype = _family(header, where), _dtype(header, where)
    read_quantization(folder)  # Refuses an unknown method.
    if header.model_type not in family.model_types:
        values = _text_values(values, header, family)
        where += "" if header.text_config is None else ": text_config"
        wrapper, header = header.model_type, parse(values, _Header, where)
        if header.model_type not in (None, wrapper, f"{wrapper}_text", *family.model_types):
            raise unsupported(where, "model_type", header.model_type, family.model_types)
    if not header.is_causal:
        raise unsupported(where, "is_causal", False, [True])
    refuse_features(values, {key: _FEATURES[key] for key in _FEATURES if key not in family.__struct_fields__}, where)
    return parse(values, family, where).spec(dtype or _dtype(header, where) or undeclared_dtype, where)


def _family(header: _Header, where: str) -> type[Family]:
    """That of the model, or of the text model inside a multimodal wrapper."""
    families, inner = families_by_model_type(), (header.text_config or {}).get("model_type")
    if header.model_type in families:
        family = families[header.model_type]
        for name in header.architectures or []:
            if name.lower() not in map(str.lower, family.architectures):  # Early conversions wrote LLaMA.
                raise unsupported(where, "architectures", name, family.architectures)
        return family
    if header.text_config is None or header.model_type is None:
        raise unsupported(where, "model_type", header.model_type, families)
    if not isinstance(inner, str) or inner not in families:
        raise unsupported(f"{where}: text_config of {header.model_type}", "model_type", inner, families)
    for name in header.architectures or []:
        if not name.endswith(_GENERATORS):
            raise unsupported(where, "architectures", name, [f"*{ending}" for ending in _GENERATORS])
    return families[inner]


def _text_values(values: dict[str, Any], wrapper: _Header, family: type[Family]) -> dict[str, Any]:
    """Early wrappers keep them beside their own. The head belongs to the wrapper, which has the last word on it."""
    text, key = values if wrapper.text_config is None else wrapper.text_config, "tie_word_embeddings"
    tied = values.get(key)
    return text | {key: (text.get(key) or family().tie_word_embeddings) if tied is None else tied}


def _dtype(header: _Header, where: str) -> DType | None:
    """None leaves the choice to the weights, which a quantizer may have narrowed without saying so."""
    if (name := header.dtype or header.torch_dtype) is None:
        return None
    if name not in _DTYPES:
        raise unsupported(where, "dtype" if header.dtype else "torch_dtype", name, _DTYPES)
    return _DTYPES[name]
