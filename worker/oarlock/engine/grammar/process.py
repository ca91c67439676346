"""Rank 0's end of a mask worker."""

import mmap
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import psutil
from msgspec import json

from oarlock.comm.channel import Channel, ChannelClosed
from oarlock.core.messages import HEARTBEAT_SECONDS
from oarlock.engine.grammar.messages import Answer, Setup, ToMaskWorker


class MaskWorkerProcess:
    """No method waits for the worker to start. It ends by itself when this process does."""

    def __init__(self, setup: Setup, vocabulary: bytes) -> None:
        """`vocabulary` is the driver's tokenizer, in JSON."""
        ours, theirs = socket.socketpair()
        with (
            theirs,
            open(os.memfd_create("oarlock-masks"), "r+b") as memory,
            open(os.memfd_create("oarlock-vocabulary"), "r+b") as tokenizer,
        ):
            memory.truncate(setup.memory_bytes)  # Only masks that are written take memory.
            self._memory = mmap.mmap(memory.fileno(), 0)
            self.masks = np.frombuffer(memoryview(self._memory)[:-1], np.int32).reshape(setup.mask_count, -1)
            tokenizer.write(vocabulary)
            tokenizer.seek(0)
            descriptors = theirs.fileno(), memory.fileno(), tokenizer.fileno()
            arguments = json.encode(setup).decode(), *map(str, descriptors)
            command = [sys.executable, "-P", "-m", "oarlock.engine.grammar.mask_worker", *arguments]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
        self.channel = Channel(ours, list[Answer])
        self.died = False
        self.froze = False
        self._held: list[ToMaskWorker] | None = []  # Until it reads, a large message would block.
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(setup.silent_seconds,), daemon=True).start()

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
        self._closed.set()
        self.channel.close()
        self._process.kill()
        self._process.wait()

    def _watch(self, silent_seconds: float) -> None:
        """In a thread, since rank 0's own may be waiting to send. While the worker starts, any work is a beat."""
        last, missed = None, 0
        with suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            while not self._closed.wait(HEARTBEAT_SECONDS):
                beat = self._memory[-1] if self._held is None else sum(process.cpu_times())
                last, missed = beat, missed + 1 if beat == last else 0
                if missed * HEARTBEAT_SECONDS >= silent_seconds:
                    self.froze = True
                    return self._process.kill()
