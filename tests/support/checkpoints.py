"""Small checkpoints for tests."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from tests.weights.writers import gptq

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


class OutsideCheckpoints:
    """A folder, named by an environment variable, of checkpoints that real tools wrote. It is not in the repository."""

    def __init__(self, variable):
        self._variable, self._folder = variable, os.environ.get(variable)

    def path(self, name) -> Path:
        if not self._folder:
            pytest.skip(f"{self._variable} is not set")
        return Path(self._folder) / name

    def names(self):
        """To parametrize a test by. Without the folder, one name, so that the test shows as skipped."""
        if not self._folder:
            return ["none"]
        names = sorted(path.parent.name for path in Path(self._folder).glob("*/config.json"))
        assert names, f"{self._variable}={self._folder} holds no checkpoint"
        return names

    def answers(self, name):
        """Its input_ids and their logits, with a Llama's first k_proj or a mixture's chosen experts."""
        return load_file(self.path(f"expected/{name}.safetensors"))


_LLAMAS, _MIXTURES = OutsideCheckpoints("OARLOCK_TEST_CHECKPOINTS"), OutsideCheckpoints("OARLOCK_TEST_MOE_CHECKPOINTS")
producer_checkpoint, producer_models, producer_answers = _LLAMAS.path, _LLAMAS.names, _LLAMAS.answers
moe_checkpoint, moe_models, moe_answers = _MIXTURES.path, _MIXTURES.names, _MIXTURES.answers
