"""Random LoRA adapters in PEFT's layout."""

import json

import torch
from safetensors.torch import load_file, save_file

from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS


def write_adapter(folder, model_folder, seed=0, r=4, **config):
    """Adapts every projection of a dense checkpoint. Returns each weight's B @ A, with no scale."""
    generator, tensors, products = torch.Generator().manual_seed(seed), {}, {}
    for name, weight in load_file(model_folder / "model.safetensors").items():
        if "_proj" in name and name.endswith(".weight"):
            outputs, inputs = weight.shape
            first = torch.randn(r, inputs, generator=generator) / inputs**0.5
            second = torch.randn(outputs, r, generator=generator) / 8
            module = "base_model.model." + name.removesuffix(".weight")
            tensors |= {f"{module}.lora_A.weight": first, f"{module}.lora_B.weight": second}
            products[name] = second @ first
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": r, "lora_alpha": r} | config))
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    return products
