"""Reads the two files of a PEFT LoRA adapter."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import safetensors.torch
import torch
from msgspec import Meta, Struct
from safetensors import SafetensorError
from torch import Tensor

from oarlock.core.errors import CheckpointError
from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from oarlock.core.settings import Count
from oarlock.models.fields import parse, unsupported
from oarlock.models.names import is_unused, module_names, projection_shapes, stored_module
from oarlock.models.spec import DType, ModelSpec
from oarlock.weights.formats.lora import Adapter, LoraWeight

_PREFIX = "base_model.model."
_ROUTED_EXPERT = re.compile(r"\.(experts|switch_mlp)\.")
# These describe training, or which modules have tensors, which the weights themselves show.
_WITHOUT_EFFECT = {
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config", "exclude_modules",
    "inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "megatron_core", "peft_version",
    "qalora_group_size", "revision", "runtime_config", "target_modules",
}  # fmt: skip
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # The others change the base weights.
}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)

T = TypeVar("T")
_Alpha = Annotated[float, Meta(ge=-1e30, le=1e30)]


class _Config(Struct, frozen=True):
    peft_type: Literal["LORA"]
    r: Count = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Count] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _by_pattern(self.rank_pattern or {}, module, self.r)
        alpha = _by_pattern(self.alpha_pattern or {}, module, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


def read_adapter(config: Mapping[str, Any], weights: bytes, spec: ModelSpec, max_rank: int) -> Adapter:
    """Takes the contents of ADAPTER_CONFIG and ADAPTER_WEIGHTS."""
    scaling, tensors = _read_config(config), _read_tensors(weights)
    modules, unread = module_names(tensors), set(tensors)
    if routed := [name for name in tensors if _ROUTED_EXPERT.search(name) and not is_unused(spec, name)]:
        raise _tensor_error(
            min(routed), "adapts a routed expert; only attention, MLPs and shared experts take adapters"
        )
    adapter = {}
    for name, outputs, inputs in projection_shapes(spec):
        if (stored := stored_module(spec, name, modules.__contains__)) is None:
            continue
        rank, scale = scaling.rank_and_scale(stored.name)
        if rank > max_rank:
            raise CheckpointError(f"{stored.name} has rank {rank}, over --max-lora-rank {max_rank}")
        first, second = (f"{stored.name}.lora_{half}.weight" for half in "AB")
        lora_a = _scaled(tensors, first, (rank, inputs), 1.0, spec.dtype)
        lora_b = _scaled(tensors, second, (stored.fused_rows or outputs, rank), scale, spec.dtype)
        adapter[name] = LoraWeight(lora_a, lora_b[stored.first_row : stored.first_row + outputs])
        unread -= {first, second}
    if foreign := [name for name in unread if not is_unused(spec, name)]:
        raise _tensor_error(min(foreign), "is not a LoRA matrix of one of this model's projections")
    if not adapter:
        raise CheckpointError(f"{ADAPTER_WEIGHTS} adapts none of this model's projections")
    return adapter


def _read_config(values: Mapping[str, Any]) -> _Config:
    for key, value in values.items():
        if key in _SUPPORTED_VALUES:
            if value not in _SUPPORTED_VALUES[key]:
                raise unsupported(ADAPTER_CONFIG, key, value, _SUPPORTED_VALUES[key])
        elif value and key == "target_parameters":
            raise CheckpointError(f"{ADAPTER_CONFIG}: {key}, which adapts routed experts, is not supported")
        elif value and key not in _WITHOUT_EFFECT and key not in _Config.__struct_fields__:
            raise CheckpointError(f"{ADAPTER_CONFIG}: {key} is not supported")
    return parse(values, _Config, ADAPTER_CONFIG)


def _read_tensors(weights: bytes) -> dict[str, Tensor]:
    try:
        return {name.removeprefix(_PREFIX): tensor for name, tensor in safetensors.torch.load(weights).items()}
    except (SafetensorError, KeyError, ValueError) as error:  # The last two: a dtype or shape that torch cannot hold.
        raise CheckpointError(f"{ADAPTER_WEIGHTS} is truncated or damaged: {error}") from error


def _by_pattern(patterns: Mapping[str, T], module: str, default: T) -> T:
    """The first pattern that matches the module's name from a dot to its end wins."""
    for pattern, value in patterns.items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise CheckpointError(f"{ADAPTER_CONFIG}: the pattern {pattern!r} is not valid: {error.msg}") from error
    return default


def _scaled(tensors: Mapping[str, Tensor], name: str, shape: tuple[int, int], scale: float, dtype: DType) -> Tensor:
    if (tensor := tensors.get(name)) is None:
        raise _tensor_error(name, "is missing")
    if tensor.dtype not in _FLOATS:
        raise _tensor_error(name, f"has dtype {tensor.dtype}, expected float32, float16 or bfloat16")
    if tensor.shape != shape:
        raise _tensor_error(name, f"has shape {list(tensor.shape)}, expected {list(shape)}")
    scaled = tensor.float() * scale
    # Large steps multiply every adapter's weights by zero for the other requests, which an infinity would turn to NaN.
    if not scaled.to(getattr(torch, dtype)).isfinite().all():
        raise _tensor_error(name, f"has values that are not finite in the model's {dtype}, once scaled")
    return scaled


def _tensor_error(name: str, problem: str) -> CheckpointError:
    return CheckpointError(f"{ADAPTER_WEIGHTS}: tensor {name} {problem}")
