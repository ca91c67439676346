"""The arguments of commands that call a running server."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from oarlock.client import Client
from oarlock.client.connection import DEFAULT_ADDRESS
from oarlock.core.errors import OarlockError


def add_connection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="HOST:PORT", nargs="?", default=DEFAULT_ADDRESS, help="default: %(default)s")
    parser.add_argument("--api-key", help="by default the first in OARLOCK_API_KEY")
    parser.add_argument("--tls", action="store_true", help="use TLS; the next three imply it")
    parser.add_argument("--ca-file", help="the authority that signed the server's certificate, in PEM")
    parser.add_argument("--cert-file", help="this client's certificate, in PEM")
    parser.add_argument("--key-file", help="the private key of --cert-file")


@contextmanager
def connect(args: argparse.Namespace) -> Iterator[Client]:
    api_key = args.api_key or os.environ.get("OARLOCK_API_KEY", "").partition(",")[0].strip() or None
    files = {"ca_file": args.ca_file, "cert_file": args.cert_file, "key_file": args.key_file}
    try:
        client = Client(args.address, api_key=api_key, tls=args.tls, **files)
    except (OSError, ValueError) as error:
        raise OarlockError(str(error)) from error
    try:
        with client:
            yield client
    except grpc.RpcError as error:
        absent = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNIMPLEMENTED)
        problem = "no Oarlock server answers" if absent else "the call failed"
        raise OarlockError(f"{problem} at {args.address}: {error.details()}") from error
