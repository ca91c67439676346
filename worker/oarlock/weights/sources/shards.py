"""Finds and opens a checkpoint's safetensors files."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError, safe_open

from oarlock.core.errors import CheckpointError
from oarlock.core.files import read_json
from oarlock.models.fields import parse

INDEX = "model.safetensors.index.json"
UNSHARDED = ("model.safetensors", "gptq_model*.safetensors")
NUMBERED = "model-*-of-*.safetensors"


def indexed_shards(folder: Path) -> list[str]:
    index = folder / INDEX
    if not index.exists():
        return []
    names = sorted(set(parse(read_json(index).get("weight_map"), dict[str, str], f"{index}: weight_map").values()))
    for name in names:
        # By name and not by target, since the hub's cache is made of links.
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{index} points outside its folder, to {name!r}")
    return names


def weight_files(folder: Path) -> list[Path]:
    """Empty for a folder with no weights. As in transformers, model.safetensors wins over an index."""
    if (folder / UNSHARDED[0]).exists():
        return [folder / UNSHARDED[0]]
    listed = [folder / name for name in indexed_shards(folder)]
    if listed and not any(path.exists() for path in listed):  # MLX can leave the index of the model it converted.
        return [folder / name for name in complete_series(path.name for path in folder.glob(NUMBERED))] or listed
    return listed or sorted(folder.glob(UNSHARDED[1]))


def complete_series(names: Iterable[str]) -> list[str]:
    """The numbered shards, if they are all of one series and none is missing."""
    numbered = sorted(name for name in names if fnmatchcase(name, NUMBERED))
    series = [f"model-{index + 1:05}-of-{len(numbered):05}.safetensors" for index in range(len(numbered))]
    return numbered if numbered == series else []


def has_weights(folder: Path) -> bool:
    return any(path.exists() for path in weight_files(folder))


def open_tensors(folder: Path, framework: Literal["np", "pt"], stack: ExitStack) -> dict[str, Any]:
    """Each tensor's lazy slice, valid until `stack` closes. Only the files' headers are read."""
    tensors: dict[str, Any] = {}
    for path in weight_files(folder):
        if not path.is_file():
            raise CheckpointError(f"the weight file {path} is missing")
        try:
            file = stack.enter_context(safe_open(path, framework))
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is truncated, damaged or unreadable: {error}") from error
        names = file.keys()
        if repeated := tensors.keys() & names:
            raise CheckpointError(f"{path} repeats the tensor {min(repeated)} of another file")
        tensors |= {name: file.get_slice(name) for name in names}
    return tensors


def write_sparse(path: Path, header: dict[str, dict[str, Any]]) -> None:
    """A safetensors file whose data is a hole, which takes no space on disk."""
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # Aligns the data.
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + max((tensor["data_offsets"][1] for tensor in header.values()), default=0))
