"""Rank 0's end of a mask worker."""

import mmap
import os
import socket
import subprocess
import sys
from contextlib import suppress

import numpy as np
from msgspec import json

from oarlock.comm.channel import Channel, ChannelClosed
from oarlock.engine.grammar.messages import Answer, Setup, ToMaskWorker


class MaskWorkerProcess:
    """No method waits for the worker to start. It ends by itself when this process does."""

    def __init__(self, setup: Setup) -> None:
        ours, theirs = socket.socketpair()
        with theirs, open(os.memfd_create("oarlock-masks"), "r+b") as memory:
            memory.truncate(setup.mask_count * setup.mask_bytes)  # Only masks that are written take memory.
            self.masks = np.frombuffer(mmap.mmap(memory.fileno(), 0), np.int32).reshape(setup.mask_count, -1)
            descriptors = theirs.fileno(), memory.fileno()
            arguments = json.encode(setup).decode(), *map(str, descriptors)
            command = [sys.executable, "-P", "-m", "oarlock.engine.grammar.mask_worker", *arguments]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
        self.channel = Channel(ours, list[Answer])
        self.died = False
        self._held: list[ToMaskWorker] | None = []  # Until it reads, a large message would block.

    def send(self, message: ToMaskWorker) -> None:
        if self._held is not None:
            self._held.append(message)
            return
        with suppress(ChannelClosed):  # `receive` notes it.
            self.channel.send(message)

    def receive(self) -> list[Answer]:
        """Those so far."""
        try:
            batches = self.channel.receive(wait=False)
        except ChannelClosed:
            self.died, batches = True, []
        if batches and self._held is not None:
            held, self._held = self._held, None
            for message in held:
                self.send(message)
        return [answer for batch in batches for answer in batch]

    def close(self) -> None:
        self.channel.close()
        self._process.kill()
        self._process.wait()
