"""A random LoRA adapter on every projection, as PEFT would save it."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from oarlock.models.names import projection_shapes
from oarlock.models.spec import ModelSpec


def write_adapter(spec: ModelSpec, rank: int, folder: Path) -> Path:
    random, tensors = np.random.default_rng(0), {}
    for name, rows, columns in projection_shapes(spec):
        for half, shape in (("A", (rank, columns)), ("B", (rows, rank))):
            values = 0.01 * random.standard_normal(shape, dtype=np.float32)
            tensors[f"base_model.model.{name}.lora_{half}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    return folder
