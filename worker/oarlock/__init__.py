"""Oarlock: a distributed multi-GPU inference worker for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock.client import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]


def __getattr__(name: str) -> Any:
    # On first use, so that a rank does not import gRPC.
    if name in __all__:
        return getattr(import_module("oarlock.client"), name)
    raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
