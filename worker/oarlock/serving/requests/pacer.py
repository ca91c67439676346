import asyncio
import time

_SECONDS_A_MESSAGE = 0.0003  # More than what one costs the driver or a Python client.


class Pacer:
    """Flushes streams together, at intervals that grow with how many there are.

    A gRPC message costs some fifty times what a token does. So a lone stream gets each token at once, while each of
    many gets several tokens a message, and neither the driver nor a client falls behind.
    """

    def __init__(self) -> None:
        self._waiting: list[asyncio.Event] = []
        self._next_flush = 0.0

    def wake_soon(self, event: asyncio.Event) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_later(max(self._next_flush - time.monotonic(), 0), self._wake_all)
        self._waiting.append(event)

    def _wake_all(self) -> None:
        self._next_flush = time.monotonic() + len(self._waiting) * _SECONDS_A_MESSAGE
        for event in self._waiting:
            event.set()
        self._waiting.clear()
