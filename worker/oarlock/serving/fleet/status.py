"""The fleet's state at one moment, for status calls and metrics."""

from typing import Literal

from msgspec import Struct

from oarlock.core.messages import RankStatus
from oarlock.serving.fleet.fleet import Fleet, ReplicaSlot


class ReplicaStatus(Struct):
    state: Literal["serving", "loading", "down"]
    restarts: int
    last_failure: str
    ranks: list[RankStatus] = []
    open_requests: int = 0
    running_requests: int = 0  # The other open ones queue.
    used_pages: int = 0
    total_pages: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    distinct_experts: float = 0


def replica_statuses(fleet: Fleet) -> list[ReplicaStatus]:
    return [_describe(slot, up=slot.replica in fleet.router.replicas) for slot in fleet.replica_slots]


def _describe(slot: ReplicaSlot, up: bool) -> ReplicaStatus:
    status = ReplicaStatus("down", slot.restarts, slot.last_failure)
    if replica := slot.replica:
        status.state, status.ranks = "serving" if up else "loading", replica.ranks
        if up:
            status.open_requests, status.used_pages = len(replica.requests), replica.used_pages
            status.running_requests = min(replica.running, status.open_requests)  # It hears of a cancel later.
            status.draft_tokens, status.accepted_tokens = replica.draft_tokens, replica.accepted_tokens
            status.preemptions, status.distinct_experts = replica.preemptions, replica.distinct_experts
            status.total_pages = replica.ready.pages
    return status
