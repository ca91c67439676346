"""The reply to GetStatus."""

from msgspec.structs import asdict

from oarlock.api import generation_pb2 as pb
from oarlock.core.plan import PAGE_TOKENS
from oarlock.serving.fleet.fleet import Fleet, ReplicaSlot


def describe(fleet: Fleet) -> pb.Status:
    replicas = [_describe_slot(slot, up=slot.replica in fleet.router.replicas) for slot in fleet.replica_slots]
    return pb.Status(replicas=replicas, waiting_requests=fleet.router.waiting)


def _describe_slot(slot: ReplicaSlot, up: bool) -> pb.ReplicaStatus:
    status = pb.ReplicaStatus(state="down", restarts=slot.restarts, last_failure=slot.last_failure)
    if replica := slot.replica:
        status.state = "serving" if up else "loading"
        status.ranks.extend(pb.RankStatus(**asdict(rank)) for rank in replica.ranks)
        if up:
            status.open_requests, status.used_pages = len(replica.requests), replica.used_pages
            status.running_requests = min(replica.running, status.open_requests)  # It hears of a cancel later.
            status.guesses, status.right_guesses = replica.draft_tokens, replica.accepted_tokens
            status.total_pages = replica.ready.kv_tokens // PAGE_TOKENS
    return status
