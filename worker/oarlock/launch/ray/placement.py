"""Reserves one replica's GPUs or CPUs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from oarlock.core.errors import StartupError
from oarlock.core.settings import Device, Settings
from oarlock.launch.ray.calls import call_ray, queue_ray_call
from oarlock.launch.ray.cluster import Cluster

PLACEMENT_SECONDS = 20.0
_ONE_HOST_SECONDS = 5.0
_TOKEN_SHARE = 0.001  # Of a CPU or a shared GPU: enough for Ray to place an actor by.
_SHARED_GPU = 0.1


class Demand(NamedTuple):
    """What one replica asks of Ray."""

    device: Device
    rank_share: float  # Of a GPU or a CPU, as is the next.
    bundle_share: float
    bundles: int

    @property
    def resource(self) -> str:
        return "GPU" if self.device == "cuda" else "CPU"


def find_demand(settings: Settings, cluster: Cluster, replicas: int) -> Demand:
    """Refuses a cluster that is too small for so many replicas. It calls Ray."""
    resources = ray.cluster_resources()
    device = settings.device or ("cuda" if resources.get("GPU") else "cpu")
    if device == "cuda" and settings.share_gpu:
        demand = Demand(device, _TOKEN_SHARE, _SHARED_GPU, 1)
    else:
        share = _TOKEN_SHARE if cluster.scratch and device == "cpu" else 1.0
        demand = Demand(device, share, share, settings.gpus)
    if demand.bundle_share * demand.bundles * replicas > resources.get(demand.resource, 0):
        raise _shortage(demand.resource, demand.bundles * replicas)
    return demand


@asynccontextmanager
async def reserve(demand: Demand) -> AsyncIterator[PlacementGroup]:
    """On one host where the bundles fit, and on as few as Ray finds otherwise."""
    hosts = [node["Resources"].get(demand.resource, 0) for node in await call_ray(ray.nodes) if node["Alive"]]
    attempts = [("PACK", PLACEMENT_SECONDS)]
    if len(hosts) > 1 and demand.bundle_share * demand.bundles <= max(hosts):
        attempts.insert(0, ("STRICT_PACK", _ONE_HOST_SECONDS))
    for strategy, seconds in attempts:
        async with _attempt(demand, strategy, seconds) as placement:
            if placement:
                yield placement
                return
    raise await call_ray(lambda: _shortage(demand.resource, demand.bundles))


@asynccontextmanager
async def _attempt(demand: Demand, strategy: str, seconds: float) -> AsyncIterator[PlacementGroup | None]:
    asked: list[PlacementGroup] = []

    def ask() -> "ray.ObjectRef[PlacementGroup]":
        asked.append(placement_group([{demand.resource: demand.bundle_share}] * demand.bundles, strategy=strategy))
        return asked[0].ready()

    try:
        ready, placement = await call_ray(ask), None
        with suppress(TimeoutError):
            await asyncio.wait_for(ready, seconds)
            placement = asked[0]
        yield placement
    finally:
        queue_ray_call(lambda: [remove_placement_group(each) for each in asked])


def _shortage(resource: str, count: int) -> StartupError:
    free = int(ray.available_resources().get(resource, 0))
    return StartupError(f"not enough {resource}s: {count} asked for, {free} free")
