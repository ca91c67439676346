import argparse

import grpc

from oarlock.api import generation_pb2 as pb
from oarlock.client import Client
from oarlock.client.connection import DEFAULT_ADDRESS
from oarlock.core.errors import OarlockError

_TIMEOUT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="HOST:PORT", nargs="?", default=DEFAULT_ADDRESS, help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    with Client(args.address) as client:
        try:
            status = client.status(timeout=_TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            raise OarlockError(f"no Oarlock server answers at {args.address}: {error.details()}") from error
    for index, replica in enumerate(status.replicas):
        _print_replica(index, replica)
    if status.waiting_requests:
        print(f"requests waiting for a replica: {status.waiting_requests}")
    return 0 if any(replica.state == "serving" for replica in status.replicas) else 1


def _print_replica(index: int, replica: pb.ReplicaStatus) -> None:
    load = f"requests {replica.open_requests}  KV pages {replica.used_pages}/{replica.total_pages}"
    print(f"replica {index}  {replica.state}  {load}  restarts {replica.restarts}")
    if replica.guesses:
        print(f"  speculation: {replica.right_guesses} of {replica.guesses} guesses accepted")
    for rank in replica.ranks:
        memory = f"{rank.used_bytes / 1e9:.1f}/{rank.total_bytes / 1e9:.1f} GB"
        print(f"  rank {rank.rank}  {rank.host}  {rank.device}  pid {rank.pid}  memory {memory}")
    if replica.last_failure:
        print(f"  last failure: {replica.last_failure}")
