"""Small checkpoints for tests."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from tests.weights.writers import gptq

_PRODUCERS_FOLDER = os.environ.get("OARLOCK_TEST_CHECKPOINTS")
TINY_LLAMA = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
}


def write_tiny_llama(folder, *, seed=0, dtype=torch.bfloat16, **overrides) -> Path:
    """A random Llama in which every parameter matters, with logits of deviation near 2 and no tokenizer."""
    model = LlamaForCausalLM(LlamaConfig(**TINY_LLAMA | overrides))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            mean, deviation = 0, (1 if "_proj" in name else 2) / parameter.shape[1] ** 0.5
        else:
            mean, deviation = (0 if name.endswith("bias") else 1), 0.2
        parameter.data.normal_(mean, deviation, generator=generator)
    model.to(dtype).save_pretrained(folder)
    return Path(folder)


def quantize(folder, out, write, **settings):
    """Saves the model in `out`, and returns its float32 equal. `write(module, weight)` is a `Written`, or None.

    The configuration is that of the first module written, with `settings` added.
    """
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tensors, modules = load_file(Path(folder) / "model.safetensors"), {}
    for name, module in model.named_modules():
        weight = tensors.get(f"{name}.weight")
        if weight is not None and weight.ndim == 2 and (written := write(name, weight.float())):
            del tensors[f"{name}.weight"]
            modules[name], module.weight.data = written, written.values
    save_modules(out, modules, json.loads((Path(folder) / "config.json").read_text()), tensors, **settings)
    return model


def save_modules(folder, modules, config=None, tensors=None, **settings):
    declared = next(iter(modules.values())).config | settings
    key = "quantization_config" if "quant_method" in declared else "quantization"
    own = {f"{name}.{leaf}": tensor for name, written in modules.items() for leaf, tensor in written.tensors.items()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "config.json").write_text(json.dumps((config or {"model_type": "llama"}) | {key: declared}))
    save_file(
        {name: each.contiguous().clone() for name, each in ((tensors or {}) | own).items()},
        Path(folder) / "model.safetensors",
    )


def projections(writer, left_alone=(), **options):
    """A `write` for `quantize`."""
    return lambda name, weight: name.endswith("_proj") and not name.endswith(left_alone) and writer(weight, **options)


def quantize_to_gptq(folder, out, group=128, symmetric=True, left_alone=()):
    return quantize(folder, out, projections(gptq, left_alone, group=group, symmetric=symmetric))


def producer_checkpoint(name) -> Path:
    """A file or folder written by a real quantization tool. These are not part of the repository."""
    if not _PRODUCERS_FOLDER:
        pytest.skip("OARLOCK_TEST_CHECKPOINTS is not set")
    return Path(_PRODUCERS_FOLDER) / name


def producer_models():
    """The names to parametrize a test by. Without their folder, one name, so that the test shows as skipped."""
    if not _PRODUCERS_FOLDER:
        return ["none"]
    names = sorted(path.parent.name for path in Path(_PRODUCERS_FOLDER).glob("*/config.json"))
    assert names, f"OARLOCK_TEST_CHECKPOINTS={_PRODUCERS_FOLDER} holds no checkpoint"
    return names


def producer_answers(name):
    """Its input_ids, their logits, and the first layer's k_proj."""
    return load_file(producer_checkpoint(f"expected/{name}.safetensors"))
