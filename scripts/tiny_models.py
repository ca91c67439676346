"""Writes small random checkpoints with a toy tokenizer, for scripts/chaos.py and scripts/soak.py.

Run it from the checkout's root: .venv/bin/python -m scripts.tiny_models FOLDER
"""

import argparse
from pathlib import Path

from tests.serving.toy import VOCAB_SIZE, write_toy
from tests.support.families import write_family

MODELS = {  # Each one's family, and changes to its configuration.
    "dense": ("llama3", {}),
    "recurrent": ("qwen3.5", {}),
    "experts": (
        "qwen3",
        {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    folder = parser.parse_args().folder
    for name, (family, changes) in MODELS.items():
        write_family(family, folder / name, vocab_size=VOCAB_SIZE, **changes)
        write_toy(folder / name, {"config.json": None})


if __name__ == "__main__":
    main()
