"""The replicas over time: which are up, and so whether the server takes calls."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

from oarlock.core.errors import StartupError
from oarlock.core.messages import Progress, Ready
from oarlock.core.settings import Settings
from oarlock.core.tasks import race
from oarlock.serving.errors import CallError, ErrorKind
from oarlock.serving.fleet.adapters import Adapters
from oarlock.serving.fleet.replica import Replica
from oarlock.serving.fleet.router import Router

# Opening a library silences a rank, and for longest when it is not yet in the page cache.
_FIRST_LOAD_PATIENCE, _RELOAD_PATIENCE = 20, 3


@dataclass(slots=True)
class ReplicaSlot:
    """One of --replicas, which one group of ranks after another fills."""

    index: int
    replica: Replica | None = None
    ready: Ready | None = None  # The latest that came up.
    restarts: int = 0
    failed_loads: int = 0  # In a row.
    last_failure: str = ""


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self.replica_slots = [ReplicaSlot(index) for index in range(settings.replicas)]
        self.router = Router()
        self.adapters = Adapters(self.router)
        self.health_listeners: list[Callable[[bool], Awaitable[None]]] = []  # Each is told of `serving`.
        self.opened = False
        self._settings = settings
        self._refusal: str | None = "the model is loading"
        self._all_up = asyncio.Event()

    @property
    def serving(self) -> bool:
        return bool(self.router.replicas) and not self._refusal

    def require_open(self) -> Ready:
        """What the smallest replica can hold. Calls are taken while every replica is being rebuilt, and wait."""
        if self._refusal:
            raise CallError(ErrorKind.UNAVAILABLE, self._refusal)
        return min((slot.ready for slot in self.replica_slots if slot.ready), key=lambda ready: ready.max_context)

    async def open(self) -> None:
        """Waits for every replica, loads the adapters of --lora, and starts to take calls."""
        await self._all_up.wait()
        for name, path in self._settings.startup_adapters.items():
            try:
                await self.adapters.load(name, path)
            except CallError as error:
                raise StartupError(f"--lora {name}={path}: {error}") from error
        self.opened, self._refusal = True, None
        await self.report_health()

    async def refuse_calls(self) -> None:
        self._refusal = "the server is stopping"
        await self.report_health()

    async def keep(self, slot: ReplicaSlot, replica: Replica, on_progress: Callable[[Progress], None]) -> NoReturn:
        """Serves from the replica once it is ready. When it is lost, moves its requests and raises the cause."""

        async def serve() -> NoReturn:
            await replica.connect(on_progress)
            await self.adapters.add_replica(replica)
            slot.ready, slot.failed_loads = replica.ready, 0
            if all(each.ready for each in self.replica_slots):
                self._all_up.set()
            await self.report_health()
            await replica.relay(self.router.dispatch)

        slot.replica = replica
        try:
            await race(replica.watch(_RELOAD_PATIENCE if self.opened else _FIRST_LOAD_PATIENCE), serve())
        finally:
            slot.replica = None
            replica.close()
            self.router.remove(replica)
            await self.report_health()

    async def report_health(self) -> None:
        for listener in self.health_listeners:
            await listener(self.serving)
