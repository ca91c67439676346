"""An adapter's folder to the messages that carry it to a rank."""

import json
from pathlib import Path

from oarlock.api.limits import MAX_ADAPTER_BYTES
from oarlock.core.errors import CheckpointError
from oarlock.core.files import read_json
from oarlock.core.messages import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterPiece, ReadAdapter, ToControl
from oarlock.serving.errors import CallError, ErrorKind, InvalidArgument

_PIECE_BYTES = 1 << 18


def read_adapter_files(folder: Path, adapter_id: int, root: Path | None) -> list[ToControl]:
    """With a `root`, the files must lie under it once every link is followed."""
    try:
        config, weights = (_find(folder, name, root) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
        order = ReadAdapter(adapter_id, json.dumps(read_json(config)))
        with weights.open("rb") as file:
            return [*map(AdapterPiece, iter(lambda: file.read(_PIECE_BYTES), b"")), order]
    except (CheckpointError, OSError, ValueError, RuntimeError) as error:  # The last two: a NUL, or a loop of links.
        raise InvalidArgument(f"cannot read the adapter: {error}") from error


def _find(folder: Path, name: str, root: Path | None) -> Path:
    path = (folder / name).resolve()
    # resolve() stops following links at a loop, and then tidies away a ".." after it. So resolve what is left.
    if root and not (path.is_relative_to(root) and path == path.resolve()):
        raise CallError(ErrorKind.PERMISSION_DENIED, "path leads outside the server's --lora-folder")
    if not path.is_file():
        raise InvalidArgument(f"the adapter's folder has no {name}")
    if path.stat().st_size > MAX_ADAPTER_BYTES:
        raise InvalidArgument(f"{name} is larger than {MAX_ADAPTER_BYTES} bytes")
    return path
