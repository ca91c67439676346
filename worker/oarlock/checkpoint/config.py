"""Reads config.json into a ModelSpec, without torch and without reading a weight."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from oarlock.checkpoint.fields import Positive, parse, refuse_features, unsupported
from oarlock.checkpoint.rope import read_rope
from oarlock.checkpoint.shards import open_tensors
from oarlock.core.errors import CheckpointError
from oarlock.core.files import read_json
from oarlock.core.settings import Count
from oarlock.core.spec import Activation, AttentionSpec, DType, LayerSpec, MlpSpec, ModelSpec

_ARCHITECTURE = "LlamaForCausalLM"
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_DTYPES: dict[str, DType] = {"bfloat16": "bfloat16", "float16": "float16", "float32": "bfloat16"}
_UNSUPPORTED = {
    "rope_interleaved": "interleaved RoPE",
    "rope_traditional": "interleaved RoPE",
    "sliding_window": "a sliding window",
    "attention_chunk_size": "chunked attention",
    "attn_logit_softcapping": "soft-capping",
    "final_logit_softcapping": "soft-capping",
    "per_layer_config": "a configuration for each layer",
}


class _Llama(Struct):
    """The defaults are those of transformers."""

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)] = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    is_causal: bool = True
    dtype: str | None = None
    torch_dtype: str | None = None  # The older name of dtype.


def read_spec(folder: Path) -> ModelSpec:
    spec, dtype_declared = read_config(folder)
    if dtype_declared and not spec.tied_head:
        return spec
    with ExitStack() as stack:
        tensors = open_tensors(folder, "np", stack)
        if not dtype_declared and "model.norm.weight" in tensors and tensors["model.norm.weight"].get_dtype() == "F16":
            spec = replace(spec, dtype="float16")
        # transformers uses a saved head that differs from the embedding, and one that does not gives the same logits.
        if all(any(name.startswith(module) for name in tensors) for module in ("lm_head.", "model.embed_tokens.")):
            spec = replace(spec, tied_head=False)
    return spec


def read_config(folder: Path) -> tuple[ModelSpec, bool]:
    """The spec as config.json alone has it, and whether it names a dtype."""
    path = folder / "config.json"
    if not path.exists() and (folder / "adapter_config.json").exists():
        raise CheckpointError(f"{folder} holds an adapter, not a model")
    values, where = read_json(path), str(path)
    _check_architecture(values, where)
    refuse_features(values, _UNSUPPORTED, where)
    config = parse(values, _Llama, where)
    dtype = config.dtype or config.torch_dtype
    if dtype is not None and dtype not in _DTYPES:
        raise unsupported(where, "dtype" if config.dtype else "torch_dtype", dtype, _DTYPES)
    if config.hidden_act not in _ACTIVATIONS:
        raise unsupported(where, "hidden_act", config.hidden_act, _ACTIVATIONS)
    if not config.is_causal:
        raise unsupported(where, "is_causal", False, [True])
    mlp = MlpSpec(config.intermediate_size, _ACTIVATIONS[config.hidden_act], config.mlp_bias)
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        hidden=config.hidden_size,
        layers=(LayerSpec(_attention(config, values, where), mlp),) * config.num_hidden_layers,
        norm_eps=config.rms_norm_eps,
        max_context=config.max_position_embeddings,
        tied_head=config.tie_word_embeddings,
        dtype=_DTYPES[dtype or "bfloat16"],
    )
    return spec, dtype is not None


def _check_architecture(values: dict[str, Any], where: str) -> None:
    if values.get("model_type") != "llama":
        raise unsupported(where, "model_type", values.get("model_type"), ["llama"])
    for name in parse(values.get("architectures") or [], list[str], f"{where}: architectures"):
        if name.lower() != _ARCHITECTURE.lower():  # Early conversions wrote LLaMA.
            raise unsupported(where, "architectures", name, [_ARCHITECTURE])


def _attention(config: _Llama, values: dict[str, Any], where: str) -> AttentionSpec:
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    if heads % kv_heads:
        raise CheckpointError(f"{where}: num_key_value_heads {kv_heads} does not divide num_attention_heads {heads}")
    if config.head_dim is None and config.hidden_size % heads:
        raise CheckpointError(f"{where}: num_attention_heads {heads} does not divide hidden_size {config.hidden_size}")
    head_dim = config.head_dim or config.hidden_size // heads
    if head_dim % 2 or head_dim > 4096:
        raise CheckpointError(f"{where}: head_dim {head_dim} must be even and at most 4096")
    rope = read_rope(values, head_dim, config.max_position_embeddings, where)
    return AttentionSpec(heads, kv_heads, head_dim, head_dim, head_dim**-0.5, rope, *[config.attention_bias] * 2)
