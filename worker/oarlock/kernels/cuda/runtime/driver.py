"""Checked calls into NVIDIA's driver and compiler libraries."""

from collections.abc import Callable
from typing import Any


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """The function's result, or an error if its status is not success."""
    status, *results = function(*arguments)
    if status.value != 0:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
