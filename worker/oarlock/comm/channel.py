"""Typed messages between the processes of one server, over TCP or a socket pair.

The side that connects first proves that it knows the secret. After that, each frame is a 4-byte length and one
msgpack message, decoded only into the type that the receiver named.
"""

import asyncio
import hashlib
import hmac
import selectors
import socket
import struct
import time
from contextlib import closing, suppress
from typing import Any, Self

from msgspec import msgpack

Address = tuple[str, int]

_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 18
_PROOF_SECONDS = 10.0
_encode = msgpack.Encoder().encode


class ChannelClosed(Exception):
    """The channel's other end is gone."""


def _proof(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()  # The same length for any secret.


def _frame(message: object) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


class _Frames:
    """Turns bytes, cut anywhere, back into messages."""

    def __init__(self, receives: Any) -> None:
        self._decode = msgpack.Decoder(receives).decode
        self._pending = bytearray()

    def feed(self, data: bytes | memoryview) -> list[Any]:
        pending = self._pending
        pending += data
        messages = []
        start = 0
        while (body := start + _LENGTH.size) <= len(pending):
            end = body + _LENGTH.unpack_from(pending, start)[0]
            if end > len(pending):
                break
            messages.append(self._decode(pending[body:end]))
            start = end
        del pending[:start]
        return messages


class Channel:
    """The blocking end of a channel."""

    def __init__(self, connection: socket.socket, receives: Any) -> None:
        connection.setblocking(True)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._frames = _Frames(receives)
        self._buffer = memoryview(bytearray(_READ_BYTES))

    @classmethod
    def connect(cls, address: Address, secret: bytes, receives: Any) -> Self:
        try:
            connection = socket.create_connection(address)
            connection.sendall(_proof(secret))
        except ConnectionError as error:
            raise ChannelClosed from error
        return cls(connection, receives)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        try:
            self._socket.sendall(_frame(message))
        except OSError as error:
            raise ChannelClosed from error

    def receive(self, wait: bool) -> list[Any]:
        """Every complete message so far; with `wait`, at least one. Those sent before a close still arrive."""
        messages: list[Any] = []
        while True:
            flags = 0 if wait and not messages else socket.MSG_DONTWAIT
            try:
                count = self._socket.recv_into(self._buffer, _READ_BYTES, flags)
            except BlockingIOError:
                return messages
            except OSError:
                count = 0
            if not count and not messages:
                raise ChannelClosed
            messages += self._frames.feed(self._buffer[:count])
            if messages and count < _READ_BYTES:
                return messages

    def close(self) -> None:
        with suppress(OSError):  # Closing alone tells the peer nothing while another thread is receiving.
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


class Listener:
    """Accepts blocking channels. Proofs are read side by side, so a silent stranger delays no one."""

    def __init__(self, secret: bytes, host: str = "127.0.0.1") -> None:
        self._proof = _proof(secret)
        self._socket = socket.create_server((host, 0))
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self.address: Address = self._socket.getsockname()

    def accept(self, receives: Any, timeout: float | None = None) -> Channel:
        """The next peer that knows the secret, or TimeoutError."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while events := self._selector.select(None if deadline is None else deadline - time.monotonic()):
            for key, _ in events:
                if key.fileobj is self._socket:
                    connection, _ = self._socket.accept()
                    self._selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))
                elif self._read_proof(*key.data):
                    return Channel(key.data[0], receives)
        raise TimeoutError(f"no peer connected within {timeout} s")

    def _read_proof(self, connection: socket.socket, proof: bytearray) -> bool:
        try:
            data = connection.recv(len(self._proof) - len(proof))
        except ConnectionError:
            data = b""
        proof += data
        if data and len(proof) < len(self._proof):
            return False
        self._selector.unregister(connection)
        if hmac.compare_digest(proof, self._proof):
            return True
        connection.close()
        return False

    def close(self) -> None:
        for key in (self._selector.get_map() or {}).values():
            if key.data:
                key.data[0].close()
        self._selector.close()
        self._socket.close()


class AsyncChannel:
    """The asyncio end of a channel. Sending only queues; a closed peer shows in `receive`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, receives: Any) -> None:
        self._reader = reader
        self._writer = writer  # asyncio has already set TCP_NODELAY.
        self._frames = _Frames(receives)

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(_frame(message))

    async def drain(self) -> None:
        """Waits until little is queued. It always lets other tasks run."""
        await asyncio.sleep(0)
        if self._writer.is_closing():
            raise ChannelClosed
        try:
            await self._writer.drain()
        except OSError as error:
            raise ChannelClosed from error

    async def receive(self) -> list[Any]:
        """Every complete message so far, and at least one."""
        try:
            while data := await self._reader.read(_READ_BYTES):
                if messages := self._frames.feed(data):
                    return messages
        except OSError as error:
            raise ChannelClosed from error
        raise ChannelClosed

    def close(self) -> None:
        self._writer.transport.abort()  # A stopped peer would never take what is queued.


class AsyncListener:
    """Accepts asyncio channels."""

    def __init__(self, secret: bytes, host: str = "127.0.0.1") -> None:
        self._proof = _proof(secret)
        self._socket = socket.create_server((host, 0))
        self._proven: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
        self._greeter = asyncio.create_task(self._greet_all())
        self._greeter.add_done_callback(lambda _: self._socket.close())
        self.address: Address = self._socket.getsockname()

    async def accept(self, receives: Any) -> AsyncChannel:
        """The next peer that knows the secret."""
        return AsyncChannel(*await self._proven.get(), receives)

    def close(self) -> None:
        self._greeter.cancel()

    async def _greet_all(self) -> None:
        with closing(await asyncio.start_server(self._greet, sock=self._socket, limit=_READ_BYTES)):
            await asyncio.Event().wait()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            proof = await asyncio.wait_for(reader.readexactly(len(self._proof)), _PROOF_SECONDS)
        except (OSError, EOFError):
            proof = b""
        if hmac.compare_digest(proof, self._proof):
            self._proven.put_nowait((reader, writer))
        else:
            writer.close()
