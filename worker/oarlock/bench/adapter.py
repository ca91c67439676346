"""A random LoRA adapter on every projection, as PEFT would save it."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from oarlock.core.spec import ModelSpec


def write_adapter(spec: ModelSpec, rank: int, folder: Path) -> Path:
    random, tensors = np.random.default_rng(0), {}
    for index, layer in enumerate(spec.layers):
        heads, width = layer.attention, layer.mlp.intermediate
        shapes = {
            "self_attn.q_proj": (heads.query_heads * heads.key_dim, spec.hidden),
            "self_attn.o_proj": (spec.hidden, heads.query_heads * heads.value_dim),
            "mlp.gate_proj": (width, spec.hidden),
            "mlp.up_proj": (width, spec.hidden),
            "mlp.down_proj": (spec.hidden, width),
        }
        if heads.kv_layer is None:
            shapes["self_attn.k_proj"] = (heads.kv_heads * heads.key_dim, spec.hidden)
            if not heads.keys_as_values:
                shapes["self_attn.v_proj"] = (heads.kv_heads * heads.value_dim, spec.hidden)
        for name, (rows, columns) in shapes.items():
            for half, shape in (("A", (rank, columns)), ("B", (rows, rank))):
                values = 0.01 * random.standard_normal(shape, dtype=np.float32)
                tensors[f"base_model.model.model.layers.{index}.{name}.lora_{half}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    return folder
