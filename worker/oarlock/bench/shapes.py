"""Models to time with random weights: the shapes of Llama 3.2 1B, 3.1 8B and 3.1 70B, and of Qwen and Gemma."""

import json
import shutil
from pathlib import Path
from typing import Any

from oarlock.bench.expert_shapes import EXPERT_SHAPES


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


def _qwen3(hidden: int, intermediate: int, layers: int, heads: int, tied: bool) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": 151_936,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 40_960,
        "rope_theta": 1_000_000.0,
    }


def _qwen3_5(hidden: int, intermediate: int, layers: int, heads: int, linear_heads: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": 248_320,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 2 if heads <= 8 else 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": linear_heads,
        "tie_word_embeddings": hidden < 4096,
        "max_position_embeddings": 262_144,
        "rope_theta": 10_000_000.0,
    }


def _gemma(model_type: str, hidden: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": 256,
        "sliding_window": 1024,
    } | others


SHAPES = {
    "1b": _llama(2048, 8192, 16, 32, tied=True, rope_factor=32.0),
    "8b": _llama(4096, 14336, 32, 32, tied=False, rope_factor=8.0),
    "70b": _llama(8192, 28672, 80, 64, tied=False, rope_factor=8.0),
    "qwen3-4b": _qwen3(2560, 9728, 36, 32, tied=True),
    "qwen3-8b": _qwen3(4096, 12288, 36, 32, tied=False),
    "qwen3-32b": _qwen3(5120, 25600, 64, 64, tied=False),
    "qwen3.5-0.8b": _qwen3_5(1024, 3584, 24, 8, 16),
    "qwen3.5-2b": _qwen3_5(2048, 6144, 24, 8, 16),
    "qwen3.5-4b": _qwen3_5(2560, 9216, 32, 16, 32),
    "qwen3.5-9b": _qwen3_5(4096, 12288, 32, 16, 32),
    "qwen3.5-27b": _qwen3_5(5120, 17408, 64, 24, 48),
    "gemma3-12b": _gemma("gemma3_text", 3840, 48, 16, rope_scaling={"rope_type": "linear", "factor": 8.0}),
    "gemma3-27b": _gemma(
        "gemma3_text", 5376, 62, 32, head_dim=128, rope_scaling={"rope_type": "linear", "factor": 8.0}
    ),
    "gemma4-31b": _gemma(
        "gemma4_text",
        5376,
        60,
        32,
        global_head_dim=512,
        num_global_key_value_heads=4,
        attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=30.0,
        max_position_embeddings=262_144,
    ),
    **EXPERT_SHAPES,
}


def write_shape(name: str, folder: Path, tokenizer: Path | None = None) -> Path:
    """`tokenizer` is a folder that has one."""
    for file in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        if tokenizer and (tokenizer / file).exists():
            shutil.copyfile(tokenizer / file, folder / file)
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    return folder
