"""Models to time with random weights: the shapes of Llama 3.2 1B, 3.1 8B and 3.1 70B."""

import json
from pathlib import Path
from typing import Any


def _llama(hidden: int, intermediate: int, layers: int, heads: int, tied: bool, rope_factor: float) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 128_256,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


SHAPES = {
    "1b": _llama(2048, 8192, 16, 32, tied=True, rope_factor=32.0),
    "8b": _llama(4096, 14336, 32, 32, tied=False, rope_factor=8.0),
    "70b": _llama(8192, 28672, 80, 64, tied=False, rope_factor=8.0),
}


def write_shape(name: str, folder: Path) -> Path:
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    return folder
