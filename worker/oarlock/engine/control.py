"""What a rank does beside its steps, on threads of their own: it sends heartbeats, and it reads adapters."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil
from msgspec.structs import replace

from oarlock.comm.channel import Channel, ChannelClosed
from oarlock.core.errors import CheckpointError
from oarlock.core.messages import (
    HEARTBEAT_SECONDS,
    AdapterPiece,
    AdapterRead,
    Heartbeat,
    RankStatus,
    ReadAdapter,
    ToControl,
)
from oarlock.core.settings import RankConfig
from oarlock.models.spec import ModelSpec

if TYPE_CHECKING:  # Heartbeats start before torch is imported, so that a hang in that import is seen too.
    from oarlock.weights.formats.lora import Adapter

_MOVED_BYTES = 4 << 20


class Control:
    """Make it on the thread that will run the steps."""

    spec: ModelSpec  # Set once the model has loaded, which is before any adapter comes.

    def __init__(self, config: RankConfig) -> None:
        self.adapters: dict[int, Adapter] = {}
        self.steps = 0
        self._config = config
        self._status = RankStatus(config.rank, socket.gethostname(), os.getpid(), config.device)
        self._step_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._channel = Channel.connect(config.control_address, config.secret, ToControl)
        self._sending = threading.Lock()
        self._loading_moves = self._resident_bytes = 0
        for job in (self._send_heartbeats, self._read_adapters):
            threading.Thread(target=job, daemon=True).start()

    def report_memory(self, used_bytes: int, total_bytes: int) -> None:
        """Later heartbeats add what this rank takes from now on. Other processes on its device do not move them."""
        self._status = replace(self._status, used_bytes=used_bytes - self._own_bytes(), total_bytes=total_bytes)
        self._send_heartbeat()

    def close(self) -> None:
        self._channel.close()

    def _send(self, message: object) -> None:
        with self._sending:
            self._channel.send(message)

    def _send_heartbeat(self) -> None:
        if (status := self._status).total_bytes:
            status = replace(status, used_bytes=status.used_bytes + self._own_bytes())
        self._send(Heartbeat(status, self._step_progress() if status.total_bytes else self._loading_progress()))

    def _step_progress(self) -> int:
        # A step on a CPU may take minutes, so there any computing counts. Waiting for a stuck GPU computes too.
        return time.clock_gettime_ns(self._step_clock) if self._config.device == "cpu" else self.steps

    def _loading_progress(self) -> int:
        """Importing, reading weights and compiling all take or free memory. A rank that waits or spins does not."""
        resident = psutil.Process().memory_info().rss
        if abs(resident - self._resident_bytes) > _MOVED_BYTES:
            self._loading_moves, self._resident_bytes = self._loading_moves + 1, resident
        return self._loading_moves

    def _own_bytes(self) -> int:
        if self._config.device == "cpu":
            return psutil.Process().memory_info().rss
        import torch

        return torch.cuda.memory_reserved(self._config.device)  # No CUDA call, which a stuck GPU would block.

    def _send_heartbeats(self) -> None:
        with suppress(ChannelClosed):
            while True:
                self._send_heartbeat()
                time.sleep(HEARTBEAT_SECONDS)

    def _read_adapters(self) -> None:
        pieces: list[bytes] = []
        with suppress(ChannelClosed):
            while True:
                for message in self._channel.receive(wait=True):
                    if isinstance(message, AdapterPiece):
                        pieces.append(message.data)
                    else:
                        self._send(AdapterRead(self._read_adapter(message, pieces)))
                        pieces.clear()

    def _read_adapter(self, order: ReadAdapter, pieces: list[bytes]) -> str | None:
        from oarlock.weights.lora import read_adapter

        try:
            spec, max_rank = self.spec, self._config.settings.max_lora_rank
            self.adapters[order.id] = read_adapter(json.loads(order.config), b"".join(pieces), spec, max_rank)
        except BaseException as error:  # The driver waits for an answer, even to a panic in safetensors.
            return str(error) if isinstance(error, CheckpointError) else repr(error)
        return None
