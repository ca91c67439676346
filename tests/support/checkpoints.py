"""Small checkpoints for tests."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig, LlamaForCausalLM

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


def quantize_to_gptq(folder, out, group=128, symmetric=True, left_alone=()):
    """Rounds the projections to 4 bits, saves them as GPTQ v1 in `out`, and returns their float32 model."""
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tensors = load_file(Path(folder) / "model.safetensors")
    for name, module in model.named_modules():
        if name.endswith("_proj") and not name.endswith(left_alone):
            codes, scales, zeros, groups = round_to_nearest(tensors.pop(f"{name}.weight").float(), group, symmetric)
            module.weight.data = (codes - zeros[:, groups]) * scales[:, groups].float()
            tensors[f"{name}.qweight"] = pack(codes).T.contiguous()
            tensors[f"{name}.qzeros"] = pack(zeros.T) - 0x11111111
            tensors[f"{name}.scales"] = scales.T.contiguous()
            tensors[f"{name}.g_idx"] = groups.int()
    config = json.loads((Path(folder) / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric}
    Path(out).mkdir(parents=True, exist_ok=True)
    (Path(out) / "config.json").write_text(json.dumps(config))
    save_file(tensors, Path(out) / "model.safetensors")
    return model


def round_to_nearest(weight, group, symmetric):
    """Codes [rows, columns], float16 scales and zero points [rows, groups], and each column's group."""
    size = weight.shape[1] if group == -1 else group
    blocks = weight.split(size, dim=1)
    low = torch.stack([block.amin(1) for block in blocks], dim=1).clamp(max=0)
    high = torch.stack([block.amax(1) for block in blocks], dim=1).clamp(min=0)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / 15).half()
    zeros = torch.full(scales.shape, 8) if symmetric else (-low / scales).round().clamp(0, 15).long()
    groups = torch.arange(weight.shape[1]) // size
    codes = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 15)
    return codes, scales, zeros, groups


def pack(codes):
    """Eight codes of the last dimension to each int32, lowest nibble first."""
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % 8))
    return (codes.unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int().contiguous()


def producer_checkpoint(name) -> Path:
    """A file or folder written by a real quantization tool. These are not part of the repository."""
    root = os.environ.get("OARLOCK_TEST_CHECKPOINTS")
    if not root:
        pytest.skip("OARLOCK_TEST_CHECKPOINTS is not set")
    return Path(root) / name
