"""The driver's end of the channels to one group of ranks. A group that replaces it gets a new one."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import NoReturn

from grpc import StatusCode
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
from oarlock.serving.errors import CallError
from oarlock.serving.fleet.ticket import Ticket
from oarlock.serving.fleet.watchdog import Watchdog

log = logging.getLogger(__name__)


class Replica:
    """Its coroutines raise ChannelClosed once a rank has gone."""

    ready: Ready  # From when `connect` returns.

    def __init__(self, settings: Settings, host: str) -> None:
        self.secret = secrets.token_bytes(32)
        self._listener, self._control_listener = AsyncListener(self.secret, host), AsyncListener(self.secret, host)
        self.address, self.control_address = self._listener.address, self._control_listener.address
        self.tickets: dict[int, Ticket] = {}
        self.used_pages = self.guesses = self.right_guesses = self.running = 0
        self._settings = settings
        self._channel: AsyncChannel | None = None
        self._controls: list[AsyncChannel] = []
        self._controlled = asyncio.Event()
        self._loaded = False
        self._watchdog = Watchdog(settings.gpus, settings.step_tokens)
        self._answers: asyncio.Queue[AdapterRead | None] = asyncio.Queue()  # None once closed.

    @property
    def ranks(self) -> list[RankStatus]:
        return [pulse.status for _, pulse in sorted(self._watchdog.pulses.items())]

    async def watch(self, loading_patience: float) -> NoReturn:
        """Raises Hang too. While it loads, a rank may be silent for `loading_patience` times as long."""

        async def tick() -> NoReturn:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                limit = self._settings.hang_seconds * (1 if self._loaded else loading_patience)
                self._watchdog.tick(HEARTBEAT_SECONDS, limit, has_work=bool(self.tickets))

        await race(tick(), *(self._listen_to_a_rank() for _ in range(self._settings.gpus)))

    async def connect(self, on_progress: Callable[[Progress], None]) -> None:
        """Returns when rank 0 is ready. `watch` must be running."""
        self._channel = await self._listener.accept(ToDriver)
        self._listener.close()
        while not self._loaded:
            for message in await self._channel.receive():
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
        for message, control in itertools.product(messages, self._controls):
            control.send(message)
            await control.drain()
        error = None
        for _ in self._controls:
            if (answer := await self._answers.get()) is None:
                raise ChannelClosed
            error = error or answer.error
        return error

    def send(self, message: ToReplica) -> None:
        assert self._channel
        self._channel.send(message)

    def submit(self, ticket: Ticket, request_id: int) -> None:
        request = ticket.request
        # A rebuilt replica may have found a little less memory than the one that the request was checked against.
        room = self.ready.max_context - len(request.token_ids)
        if room < (0 if request.score else len(ticket.output_ids) + 1):
            message = f"the KV pool now holds only {self.ready.max_context} tokens"
            return ticket.recipient.fail(CallError(StatusCode.RESOURCE_EXHAUSTED, message))
        ticket.id = request_id
        self.tickets[ticket.id] = ticket
        self.send(
            replace(request, id=ticket.id, output_ids=ticket.output_ids, max_tokens=min(request.max_tokens, room))
        )

    def cancel(self, ticket: Ticket) -> None:
        """Does nothing for a request that is not running here."""
        if self.tickets.pop(ticket.id, None):
            self.send(Cancel(ticket.id))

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
        self.used_pages, self.guesses, self.right_guesses = (
            message.used_pages,
            message.draft_tokens,
            message.accepted_tokens,
        )
        self.running = message.running
        tickets = self.tickets
        for output in message.outputs:
            if ticket := tickets.pop(output.id, None) if output.finish else tickets.get(output.id):
                ticket.output_ids += output.token_ids
                try:
                    ticket.recipient.add(ticket.index, output)
                except Exception:  # One call's trouble must not end the relay for all.
                    log.exception("Could not handle the output of request %d", output.id)
                    error = CallError(StatusCode.INTERNAL, "the server could not handle the model's output")
                    ticket.recipient.fail(error)
