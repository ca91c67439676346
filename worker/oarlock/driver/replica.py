"""The driver's end of the channel to a replica's rank 0."""

import itertools
import logging
import secrets
from collections.abc import Callable
from typing import Protocol

from grpc import StatusCode
from msgspec.structs import replace

from oarlock.comm.channel import AsyncChannel, AsyncListener
from oarlock.core.messages import Cancel, Outputs, Progress, Ready, ToDriver
from oarlock.core.requests import Output, Request
from oarlock.driver.errors import CallError

log = logging.getLogger(__name__)

_STOPPED = "the model has stopped"


class Recipient(Protocol):
    def add(self, output: Output) -> None: ...

    def fail(self, error: CallError) -> None: ...


class Replica:
    def __init__(self) -> None:
        self.secret = secrets.token_bytes(32)
        self._listener = AsyncListener(self.secret)
        self.address = self._listener.address
        self.used_pages = 0
        self._ready: Ready | None = None
        self._channel: AsyncChannel | None = None
        self._recipients: dict[int, Recipient] = {}
        self._ids = itertools.count()

    async def connect(self, on_progress: Callable[[Progress], None]) -> None:
        """Returns when rank 0 is ready. Like `relay`, raises ChannelClosed."""
        self._channel = await self._listener.accept(ToDriver)
        while not self._ready:
            for message in await self._channel.receive():
                if isinstance(message, Progress):
                    on_progress(message)
                elif isinstance(message, Ready):
                    self._ready = message

    async def relay(self) -> None:
        while self._channel:
            for message in await self._channel.receive():
                self._deliver(message)

    def close(self) -> None:
        """Ends every open request. The ranks return when they see the channel close."""
        if self._channel:
            self._channel.close()
        self._channel = None
        while self._recipients:
            self._recipients.popitem()[1].fail(CallError(StatusCode.UNAVAILABLE, _STOPPED))

    def require_ready(self) -> Ready:
        if not self._ready:
            raise CallError(StatusCode.UNAVAILABLE, "the model is loading")
        if not self._channel:
            raise CallError(StatusCode.UNAVAILABLE, _STOPPED)
        return self._ready

    def submit(self, request: Request, recipient: Recipient) -> int:
        """Returns the id that the request was given."""
        self.require_ready()
        assert self._channel
        request = replace(request, id=next(self._ids))
        self._recipients[request.id] = recipient
        self._channel.send(request)
        return request.id

    def cancel(self, request_id: int) -> None:
        """Does nothing for a request that has ended."""
        if self._recipients.pop(request_id, None) and self._channel:
            self._channel.send(Cancel(request_id))

    def _deliver(self, message: Outputs) -> None:
        self.used_pages = message.used_pages
        recipients = self._recipients
        for output in message.outputs:
            if recipient := recipients.pop(output.id, None) if output.finish else recipients.get(output.id):
                try:
                    recipient.add(output)
                except Exception:  # One call's trouble must not end the relay for all.
                    log.exception("Could not handle the output of request %d", output.id)
                    recipient.fail(CallError(StatusCode.INTERNAL, "the server could not handle the model's output"))
