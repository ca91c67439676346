"""Reads JSON and PEM files, however an editor saved them."""

import json
import os
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

from oarlock.core.errors import CheckpointError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def read_pem(file: str | os.PathLike[str]) -> bytes:
    """gRPC finds no certificate or key after a byte-order mark."""
    return Path(file).read_bytes().removeprefix(BOM_UTF8)
