"""How both clients connect."""

import os
import re
from functools import partial
from typing import Any, TypedDict

import grpc

from oarlock.api.generation_pb2_grpc import GenerationStub
from oarlock.api.limits import API_KEY_PATTERN, MESSAGE_SIZE_OPTIONS
from oarlock.core.files import read_pem

DEFAULT_ADDRESS = "127.0.0.1:50051"

_CHANNEL_OPTIONS = [
    *MESSAGE_SIZE_OPTIONS,
    ("grpc.keepalive_time_ms", 30_000),  # A queued call is silent, and so is a dead server.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    ("grpc.use_local_subchannel_pool", 1),  # A new client does not inherit another's back-off.
    ("grpc.enable_http_proxy", 0),  # gRPC would send even loopback calls to $http_proxy.
]


class ConnectOptions(TypedDict, total=False):
    """The files are in PEM, and each implies `tls`."""

    api_key: str | None
    tls: bool
    ca_file: str | os.PathLike[str] | None  # Who signed the server's certificate; by default the public authorities.
    cert_file: str | os.PathLike[str] | None
    key_file: str | os.PathLike[str] | None


def connect(api: Any, address: str, options: ConnectOptions) -> tuple[Any, GenerationStub]:
    """A channel of `api`, which is grpc or grpc.aio, and a stub that sends the key with every call."""
    if unknown := options.keys() - ConnectOptions.__optional_keys__:  # A misspelt `tls` must not mean plain text.
        raise TypeError(f"unknown options: {', '.join(sorted(unknown))}")
    if (api_key := options.get("api_key")) is not None and not re.fullmatch(API_KEY_PATTERN, api_key):
        raise ValueError("api_key must be 1 to 1024 printable ASCII characters, without spaces")
    files = options.get("ca_file"), options.get("key_file"), options.get("cert_file")
    if bool(files[1]) != bool(files[2]):
        raise ValueError("cert_file and key_file must be given together")
    if options.get("tls") or any(files):
        credentials = grpc.ssl_channel_credentials(*(read_pem(file) if file else None for file in files))
        channel = api.secure_channel(address, credentials, _CHANNEL_OPTIONS)
    else:
        channel = api.insecure_channel(address, _CHANNEL_OPTIONS)
    stub = GenerationStub(channel)
    if api_key:
        metadata = (("authorization", f"Bearer {api_key}"),)
        for name, method in vars(stub).items():
            setattr(stub, name, keyed := partial(method, metadata=metadata))
            if hasattr(method, "future"):
                vars(keyed)["future"] = partial(method.future, metadata=metadata)
    return channel, stub
