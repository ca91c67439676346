"""The Python client. It needs only gRPC and protobuf."""

from oarlock.client.asynchronous import AsyncClient
from oarlock.client.blocking import Client
from oarlock.client.requests import InvalidRequest
from oarlock.client.results import Completion, Generation, Score, ToolCall

__all__ = ["AsyncClient", "Client", "Completion", "Generation", "InvalidRequest", "Score", "ToolCall"]
