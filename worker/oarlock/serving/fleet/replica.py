"""The driver's end of the channels to one group of ranks. A group that replaces it gets a new one."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from msgspec.structs import replace

from oarlock.comm.channel import AsyncChannel, AsyncListener, ChannelClosed
from oarlock.core.messages import (
    HEARTBEAT_SECONDS,
    AdapterRead,
    Cancel,
    FromControl,
    Heartbeat,
    Outputs,
    Progress,
    RankStatus,
    Ready,
    ToControl,
    ToDriver,
    ToReplica,
)
from oarlock.core.settings import Settings
from oarlock.core.tasks import race
from oarlock.serving.errors import CallError, ErrorKind
from oarlock.serving.fleet.watchdog import Hang, Watchdog

if TYPE_CHECKING:
    from oarlock.serving.fleet.router import TrackedRequest

log = logging.getLogger(__name__)

_ADAPTER_PATIENCE = 10  # Times --hang-seconds.


class Replica:
    """Its coroutines raise ChannelClosed once a rank has gone."""

    ready: Ready  # From when `connect` returns.

    def __init__(self, settings: Settings, host: str) -> None:
        self.secret = secrets.token_bytes(32)
        self._listener, self._control_listener = AsyncListener(self.secret, host), AsyncListener(self.secret, host)
        self.address, self.control_address = self._listener.address, self._control_listener.address
        self.requests: dict[int, TrackedRequest] = {}
        self.used_pages = self.draft_tokens = self.accepted_tokens = self.running = self.preemptions = 0
        self.distinct_experts = 0.0
        self._settings = settings
        self._channel: AsyncChannel | None = None
        self._controls: list[AsyncChannel] = []
        self._controlled = asyncio.Event()
        self._loaded = False
        self._reading_seconds: float | None = None  # Since the latest piece of an adapter that is being read.
        self._watchdog = Watchdog(settings.gpus, settings.step_tokens)
        self._answers: asyncio.Queue[AdapterRead | None] = asyncio.Queue()  # None once closed.

    @property
    def ranks(self) -> list[RankStatus]:
        return [heartbeat.status for _, heartbeat in sorted(self._watchdog.heartbeats.items())]

    async def watch(self, loading_patience: float) -> NoReturn:
        """Raises Hang too. While it loads, a rank may be silent for `loading_patience` times as long."""

        async def tick() -> NoReturn:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                if self._loaded:
                    self._watchdog.tick(HEARTBEAT_SECONDS, self._settings.hang_seconds, has_work=bool(self.requests))
                else:
                    self._watchdog.tick_loading(HEARTBEAT_SECONDS, self._settings.hang_seconds * loading_patience)
                if self._reading_seconds is not None:
                    self._reading_seconds += HEARTBEAT_SECONDS
                    if self._reading_seconds > (limit := self._settings.hang_seconds * _ADAPTER_PATIENCE):
                        raise Hang(f"reading an adapter hung: a rank gave no answer for {limit:g} s")

        await race(tick(), *(self._listen_to_a_rank() for _ in range(self._settings.gpus)))

    async def connect(self, on_progress: Callable[[Progress], None]) -> None:
        """Returns when rank 0 is ready. `watch` must be running."""
        self._channel = await self._listener.accept(ToDriver)
        self._listener.close()
        while not self._loaded:
            for message in await self._channel.receive():
                self._watchdog.note_progress()
                if isinstance(message, Progress):
                    on_progress(message)
                elif isinstance(message, Ready):
                    self.ready, self._loaded = message, True
        await self._controlled.wait()

    async def relay(self, after_outputs: Callable[[], None]) -> NoReturn:
        assert self._channel
        while True:
            for message in await self._channel.receive():
                self._deliver(message)
            after_outputs()

    async def read_adapter(self, messages: Sequence[ToControl]) -> str | None:
        """Has every rank read an adapter, one at a time. Returns what is wrong with it."""
        try:
            for message, control in itertools.product(messages, self._controls):
                self._reading_seconds = 0
                control.send(message)
                await control.drain()
            error = None
            for _ in self._controls:
                if (answer := await self._answers.get()) is None:
                    raise ChannelClosed
                error = error or answer.error
            return error
        finally:
            self._reading_seconds = None

    def send(self, message: ToReplica) -> None:
        assert self._channel
        self._channel.send(message)

    def submit(self, tracked: "TrackedRequest", request_id: int) -> None:
        request = tracked.request
        # A rebuilt replica may have found a little less memory than the one that the request was checked against.
        room = self.ready.max_context - len(request.token_ids)
        if room < (0 if request.score else len(tracked.output_ids) + 1):
            message = f"the KV pool now holds only {self.ready.max_context} tokens"
            return tracked.recipient.fail(CallError(ErrorKind.RESOURCE_EXHAUSTED, message))
        tracked.id = request_id
        self.requests[tracked.id] = tracked
        self.send(
            replace(request, id=tracked.id, output_ids=tracked.output_ids, max_tokens=min(request.max_tokens, room))
        )

    def cancel(self, tracked: "TrackedRequest") -> None:
        """Does nothing for a request that is not running here."""
        if self.requests.pop(tracked.id, None):
            self.send(Cancel(tracked.id))

    def close(self) -> None:
        """The ranks return when they see their channels close."""
        for end in filter(None, (self._listener, self._control_listener, self._channel, *self._controls)):
            end.close()
        self._answers.put_nowait(None)

    async def _listen_to_a_rank(self) -> NoReturn:
        control = await self._control_listener.accept(FromControl)
        self._controls.append(control)
        if len(self._controls) == self._settings.gpus:
            self._control_listener.close()
            self._controlled.set()
        while True:
            for message in await control.receive():
                if isinstance(message, Heartbeat):
                    self._watchdog.hear(message)
                else:
                    self._answers.put_nowait(message)

    def _deliver(self, message: Outputs) -> None:
        self.used_pages, self.running = message.used_pages, message.running
        self.draft_tokens, self.accepted_tokens = message.draft_tokens, message.accepted_tokens
        requests, self.preemptions = self.requests, message.preemptions
        self.distinct_experts = message.distinct_experts or self.distinct_experts
        for request_id in message.started:
            if tracked := requests.get(request_id):
                tracked.recipient.note_start()
        for output in message.outputs:
            if tracked := requests.pop(output.id, None) if output.finish else requests.get(output.id):
                tracked.output_ids += output.token_ids
                try:
                    tracked.recipient.add(tracked.index, output)
                except Exception:  # One call's trouble must not end the relay for all.
                    log.exception("Could not handle the output of request %d", output.id)
                    error = CallError(ErrorKind.INTERNAL, "the server could not handle the model's output")
                    tracked.recipient.fail(error)
