"""Oarlock: a distributed multi-GPU inference worker for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock.cli.private import serve as serve
    from oarlock.client import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]  # Not `serve`, which needs the server extra.
_MODULES = {"AsyncClient": "oarlock.client", "Client": "oarlock.client", "serve": "oarlock.cli.private"}


def __getattr__(name: str) -> Any:
    # On first use, so that a rank does not import gRPC.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'oarlock' has no attribute {name!r}")
