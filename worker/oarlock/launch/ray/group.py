"""Starts, watches and ends the ranks of one replica."""

import asyncio
import os
import secrets
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import ray
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from oarlock.core.errors import StartupError
from oarlock.core.settings import LOOPBACK, RankConfig, Settings
from oarlock.launch.failure import Evidence, Failure
from oarlock.launch.ray.actor import Placement, Rank
from oarlock.launch.ray.calls import call_ray, queue_ray_call
from oarlock.launch.ray.cluster import Cluster
from oarlock.launch.ray.placement import find_demand, reserve
from oarlock.serving.fleet.replica import Replica
from oarlock.serving.model import ServedModel

_ACTOR_SECONDS = 60.0  # For an actor to start and answer.
_SETTLE_SECONDS = 1.0  # For the other ranks to end, once one has or the driver's channels have closed.
_KILL_SECONDS = 10.0
_RANK = ray.remote(Rank)


class RankGroup:
    def __init__(self, settings: Settings, cluster: Cluster) -> None:
        self._settings = settings
        self._cluster = cluster
        self._reservation = AsyncExitStack()
        self._actors: list[Any] = []  # This and the next two are by rank.
        self._placements: list[Placement] = []
        self._runs: list[asyncio.Task[Failure | None]] = []

    @property
    def devices(self) -> list[str]:
        return ["cpu" if placement.gpu is None else f"cuda:{placement.gpu}" for placement in self._placements]

    async def place(self, with_all_replicas: bool = False) -> None:
        """`with_all_replicas` refuses a cluster that has room for this replica but not for the others."""
        settings, ranks = self._settings, self._settings.gpus
        replicas = settings.replicas if with_all_replicas else 1
        demand = await call_ray(lambda: find_demand(settings, self._cluster, replicas))
        self._settings, on_gpu = replace(settings, device=demand.device), demand.device == "cuda"
        group = await self._reservation.enter_async_context(reserve(demand))

        def start_actors() -> list[Any]:
            for rank in range(ranks):
                options = _RANK.options(
                    num_cpus=0 if on_gpu else demand.rank_share,
                    num_gpus=demand.rank_share if on_gpu else 0,
                    max_restarts=0,  # A restarted rank cannot rejoin the others.
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank % demand.bundles),
                )
                self._actors.append(options.remote())
            return [actor.placement.remote() for actor in self._actors]

        placements = await _answer(asyncio.gather(*await call_ray(start_actors)))
        # Bundles are not in the order of their GPUs. Rank 0 talks to the driver, so the driver's host comes first.
        order = sorted(
            range(ranks), key=lambda index: (placements[index].host != self._cluster.host, placements[index])
        )
        self._actors = [self._actors[index] for index in order]
        self._placements = [placements[index] for index in order]

    async def start(self, model: ServedModel, replica: Replica) -> None:
        hosts, scratch = [placement.host for placement in self._placements], self._cluster.scratch
        leader_host = hosts[0] if len(set(hosts)) > 1 else LOOPBACK
        store_socket = None
        if not scratch and len(hosts) > 1:
            store_socket = await _answer(await call_ray(lambda: self._actors[0].bind_store.remote(leader_host)))
        # Ray's processes have another home and another OMP_NUM_THREADS, so both are resolved here.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "oarlock", "kernels")
        threads = os.environ.get("OMP_NUM_THREADS", "")
        config = RankConfig(
            settings=self._settings,
            folder=str(model.folder),
            rank=0,
            device="",
            token_limit=model.token_limit,
            eos_ids=model.drawable_eos_ids,
            driver_address=replica.address,
            control_address=replica.control_address,
            secret=replica.secret,
            store_path=str(scratch / f"store-{secrets.token_hex(8)}") if scratch else "",
            store_socket=store_socket,
            leader_host=leader_host,
            kernel_cache=str(cache),
            threads=int(threads) if threads.isdecimal() else None,
        )
        manifests = [pin.manifest for pin in model.pins]
        for rank, (actor, device) in enumerate(zip(self._actors, self.devices, strict=True)):
            neighbours = hosts.count(hosts[rank]) * self._settings.replicas
            vocabulary = model.chat.vocabulary if model.chat and not rank else b""
            own = replace(config, rank=rank, device=device, vocabulary=vocabulary)
            run = partial(actor.run.remote, own, manifests, neighbours)
            self._runs.append(asyncio.create_task(_watch(rank, await call_ray(run))))

    async def wait_for_an_end(self) -> None:
        await asyncio.wait(self._runs, return_when=asyncio.FIRST_COMPLETED)

    async def explain_failure(self) -> str | None:
        """Call it once a rank has ended or the channels have closed."""
        await asyncio.wait(self._runs, timeout=_SETTLE_SECONDS)
        failures = [failure for run in self._runs if run.done() and (failure := run.result())]
        return min(failures).message if failures else None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, *_: object) -> None:
        try:
            queue_ray_call(self._kill_actors)
            if self._runs and not error_type:  # The group that replaces this one needs its memory.
                await asyncio.wait(self._runs, timeout=_KILL_SECONDS)
        finally:
            for run in self._runs:
                run.cancel()
            await self._reservation.aclose()

    def _kill_actors(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())


async def _answer(call: Any) -> Any:
    try:
        return await asyncio.wait_for(call, _ACTOR_SECONDS)
    except TimeoutError:
        raise StartupError(f"a rank did not start within {_ACTOR_SECONDS:g} s") from None
    except RayError as error:
        raise StartupError(f"a rank did not start: {error}") from error


async def _watch(rank: int, run: "ray.ObjectRef[Failure | None]") -> Failure | None:
    try:
        return await run
    except RayError:
        return Failure(Evidence.DIED, f"rank {rank} died: its process was killed, crashed or ran out of memory")
