"""Times the reading of a checkpoint's routed experts, beside a plain read of its files from the page cache.

python -m scripts.measure_loading [--layers 48 --experts 128 --hidden 2048 --width 768 --format gptq --device cuda]
"""

import argparse
import json
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from oarlock.models.blocks.experts import ExpertsSpec
from oarlock.models.sharding import Shard
from oarlock.models.spec import layer_prefix
from oarlock.weights.sources.config import read_spec
from oarlock.weights.sources.shards import INDEX
from oarlock.weights.sources.source import open_source

_FORMATS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
}


def _module(kind: str, rows: int, columns: int) -> dict[str, Tensor]:
    if kind == "fp8":
        codes = torch.ones(rows, columns, dtype=torch.uint8).view(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": torch.ones(rows // 128, columns // 128)}
    return {
        "qweight": torch.ones(columns // 8, rows, dtype=torch.int32),
        "qzeros": torch.full((columns // 128, rows // 8), 0x77777777, dtype=torch.int32),
        "scales": torch.ones(columns // 128, rows, dtype=torch.float16),
        "g_idx": torch.arange(columns, dtype=torch.int32) // 128,
    }


def _write(folder: Path, args: argparse.Namespace) -> int:
    """Returns how many tensors there are."""
    wide, files = (args.width, args.hidden), {}
    for layer in range(args.layers):
        tensors = {
            f"{layer_prefix(layer)}mlp.experts.{expert}.{name}.{leaf}": tensor
            for expert in range(args.experts)
            for name, shape in (("gate_proj", wide), ("up_proj", wide), ("down_proj", wide[::-1]))
            for leaf, tensor in _module(args.format, *shape).items()
        }
        save_file(tensors, folder / f"{layer}.safetensors")
        files |= dict.fromkeys(tensors, f"{layer}.safetensors")
    sizes = {"num_hidden_layers": args.layers, "num_experts": args.experts, "moe_intermediate_size": args.width}
    config = {"model_type": "qwen3_moe", "hidden_size": args.hidden, "quantization_config": _FORMATS[args.format]}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return len(files)


def _load(folder: Path, shard: Shard, device: torch.device) -> int:
    """Returns the bytes that the rank then holds."""
    spec, held = read_spec(folder), 0
    with closing(open_source(folder, spec, device, None)) as source:
        for layer, block in enumerate(spec.blocks(ExpertsSpec)):
            runs = source.experts(block.stack(spec.hidden, shard).under(layer_prefix(layer)))
            held += sum(tensor.nbytes for run in runs for part in run for tensor in part.weight.tensors.values())
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 48, "experts": 128, "hidden": 2048, "width": 768}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--format", choices=_FORMATS, default="gptq")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    torch.zeros(1, device=args.device)
    with tempfile.TemporaryDirectory() as name:
        count, start, size = _write(folder := Path(name), args), time.perf_counter(), 0
        cpu_start = time.process_time()
        for path in folder.glob("*.safetensors"):
            size += len(path.read_bytes())
        print(f"{count} tensors, {size / 1e9:.2f} GB")
        print(f"plain read: {time.perf_counter() - start:.2f} s, {time.process_time() - cpu_start:.2f} s of CPU")
        for ranks in (1, 2, 8):
            start, cpu_start = time.perf_counter(), time.process_time()
            held = _load(folder, Shard(0, ranks), args.device)
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
            print(f"rank 0 of {ranks}: {seconds:.2f} s, {cpu:.2f} s of CPU, for {held / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
