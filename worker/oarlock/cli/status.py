import argparse

from oarlock.api import generation_pb2 as pb
from oarlock.cli.connect import add_connection, connect

_TIMEOUT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection(parser)


def run(args: argparse.Namespace) -> int:
    with connect(args) as client:
        status = client.status(timeout=_TIMEOUT_SECONDS)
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
