"""Places, starts, watches and ends the ranks of one replica."""

import asyncio
import os
import secrets
from pathlib import Path
from typing import Any, Self

import ray
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from oarlock.core.errors import StartupError
from oarlock.core.settings import RankConfig, Settings
from oarlock.driver.model import ServedModel
from oarlock.driver.replica import Replica
from oarlock.launch.actor import Rank
from oarlock.launch.failure import Evidence, Failure

PLACEMENT_SECONDS = 20.0
_SETTLE_SECONDS = 2.0  # For the other ranks to end, once one has or the driver's channel has closed.
_TOKEN_SHARE = 0.001  # Of a CPU or a shared GPU: enough for Ray to place an actor by.
_SHARED_GPU = 0.1


class RankGroup:
    def __init__(self, settings: Settings) -> None:
        has_gpu = ray.cluster_resources().get("GPU", 0) > 0
        self._settings = replace(settings, device=settings.device or ("cuda" if has_gpu else "cpu"))
        self._placement: PlacementGroup | None = None
        self._actors: list[Any] = []
        self.devices: list[str] = []  # This and the next are by rank.
        self.runs: list[asyncio.Task[Failure | None]] = []

    async def place(self) -> None:
        ranks, on_gpu = self._settings.gpus, self._settings.device == "cuda"
        shared = on_gpu and self._settings.share_gpu
        if on_gpu:
            placement = await self._reserve([{"GPU": _SHARED_GPU}] if shared else [{"GPU": 1.0}] * ranks)
        else:
            placement = await self._reserve([{"CPU": _TOKEN_SHARE}] * ranks)
        actor_class = ray.remote(Rank)
        for rank in range(ranks):
            self._actors.append(
                actor_class.options(
                    num_cpus=0 if on_gpu else _TOKEN_SHARE,
                    num_gpus=_TOKEN_SHARE if shared else int(on_gpu),
                    max_restarts=0,  # A restarted rank cannot rejoin the others.
                    scheduling_strategy=PlacementGroupSchedulingStrategy(placement, 0 if shared else rank),
                ).remote()
            )
        if on_gpu:  # Bundles are not in the order of their GPUs.
            gpus = await asyncio.gather(*(actor.gpu.remote() for actor in self._actors))
            order = sorted(range(ranks), key=gpus.__getitem__)
            self._actors = [self._actors[index] for index in order]
            self.devices = [f"cuda:{gpus[index]}" for index in order]
        else:
            self.devices = ["cpu"] * ranks

    def start(self, model: ServedModel, replica: Replica, scratch: Path) -> None:
        # Ray's processes have another home, so resolve the cache here.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "oarlock", "kernels")
        store = scratch / f"store-{secrets.token_hex(8)}"
        for rank, actor in enumerate(self._actors):
            config = RankConfig(
                settings=self._settings,
                folder=str(model.folder),
                rank=rank,
                device=self.devices[rank],
                token_limit=model.token_limit,
                driver_address=replica.address,
                secret=replica.secret,
                store_path=str(store),
                kernel_cache=str(cache),
            )
            self.runs.append(asyncio.create_task(_watch(rank, actor.run.remote(config, self._environment(rank)))))

    async def explain_failure(self) -> str:
        """Call it once a rank has ended or the channel has closed."""
        await self._settle()
        failures = [failure for run in self.runs if run.done() and (failure := run.result())]
        return min(failures).message if failures else "rank 0 closed its channel to the driver"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        try:
            if self.runs and not error_type:
                await self._settle()
        finally:
            for run in self.runs:
                run.cancel()
            for actor in self._actors:
                ray.kill(actor)
            if self._placement:
                remove_placement_group(self._placement)

    async def _settle(self) -> None:
        await asyncio.wait(self.runs, timeout=_SETTLE_SECONDS)

    async def _reserve(self, bundles: list[dict[str, float]]) -> PlacementGroup:
        [resource] = bundles[0]
        if sum(bundle[resource] for bundle in bundles) <= ray.cluster_resources().get(resource, 0):
            self._placement = placement_group(bundles, strategy="STRICT_PACK")
            try:
                await asyncio.wait_for(self._placement.ready(), PLACEMENT_SECONDS)
                return self._placement
            except TimeoutError:
                pass
        free = int(ray.available_resources().get(resource, 0))
        raise StartupError(f"not enough {resource}s: {len(bundles)} asked for, {free} free")

    def _environment(self, rank: int) -> dict[str, str]:
        threads = max(len(os.sched_getaffinity(0)) // self._settings.gpus, 1)
        environment = {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
        }
        if self._settings.share_gpu:
            environment["NCCL_HOSTID"] = f"rank{rank}"  # NCCL refuses two ranks on one GPU of one host.
        return environment


async def _watch(rank: int, run: "ray.ObjectRef[Failure | None]") -> Failure | None:
    try:
        return await run
    except RayError:
        return Failure(Evidence.DIED, f"rank {rank} died: its process was killed, crashed or ran out of memory")
