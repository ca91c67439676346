"""Reserves one replica's GPUs or CPUs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from oarlock.core.errors import StartupError

PLACEMENT_SECONDS = 20.0
_ONE_HOST_SECONDS = 5.0


@asynccontextmanager
async def reserve(resource: str, share: float, count: int) -> AsyncIterator[PlacementGroup]:
    """`count` bundles of `share` each: on one host where they fit, and on as few as Ray finds otherwise."""
    check_cluster_has(resource, share, count)
    hosts = [node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]]
    attempts = [("PACK", PLACEMENT_SECONDS)]
    if len(hosts) > 1 and share * count <= max(hosts):
        attempts.insert(0, ("STRICT_PACK", _ONE_HOST_SECONDS))
    for strategy, seconds in attempts:
        placement = placement_group([{resource: share}] * count, strategy=strategy)
        try:
            if await _is_ready_within(placement, seconds):
                yield placement
                return
        finally:
            remove_placement_group(placement)
    raise _shortage(resource, count)


def check_cluster_has(resource: str, share: float, count: int) -> None:
    if share * count > ray.cluster_resources().get(resource, 0):
        raise _shortage(resource, count)


async def _is_ready_within(placement: PlacementGroup, seconds: float) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(placement.ready(), seconds)
        return True
    return False


def _shortage(resource: str, count: int) -> StartupError:
    free = int(ray.available_resources().get(resource, 0))
    return StartupError(f"not enough {resource}s: {count} asked for, {free} free")
