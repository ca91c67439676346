"""The mask worker's process. Apart from rank 0, it cannot take the step loop's GIL or bring the replica down."""

import mmap
import os
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NoReturn

from llguidance import LLTokenizer
from msgspec import json

from oarlock.comm.channel import Channel, ChannelClosed
from oarlock.core.messages import HEARTBEAT_SECONDS
from oarlock.core.requests import Constraint
from oarlock.engine.grammar.lane import Job, Lane
from oarlock.engine.grammar.matcher import Matcher
from oarlock.engine.grammar.messages import Advance, Answer, Open, Setup, ToMaskWorker
from oarlock.engine.grammar.trial import try_compiling

_SHORT_SECONDS = 1e-4  # After a mask that took longer, the stream's next gets a thread to itself.
_SHORT_THREADS = 2  # The others share so many. More would spend their time passing the GIL around.
_QUICK_SECONDS, _SLOW_MASKS = 0.002, 8  # After a mask that took longer, so many more go to the slow lane.
_SWITCH_SECONDS = 1e-4  # Checking a schema is Python, which by default would keep the GIL for 5 ms at a time.
_STACK_BYTES = 256 << 20  # Grammars are compiled by recursion.
_LARGE_CHARACTERS = 16_384  # Larger constraints have threads of their own, and a trial.
_TRIALS_REMEMBERED = 1024
_COMPILES_A_CLIENT = 2  # Of each size, at once.
_ERROR_CHARACTERS = 500  # A status must fit in gRPC's metadata.


@dataclass(slots=True)
class _Stream:
    id: int
    constraint: Constraint
    mask_index: int = -1
    matcher: Matcher | None = None
    last_seconds: float = 0
    slow_masks: int = 0
    busy: bool = False
    closed: bool = False

    @property
    def large(self) -> bool:
        return sum(len(each.text) for each in (self.constraint, *self.constraint.parts)) > _LARGE_CHARACTERS


@dataclass(slots=True)
class _Share:
    running: int = 0
    waiting: deque[Job] = field(default_factory=deque)


class CompileQueue:
    """Clients take turns. A request that has been closed by its turn costs nothing."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._lock = threading.Lock()
        self._shares: dict[int, _Share] = {}

    def put(self, client: int, job: Job) -> None:
        with self._lock:
            self._shares.setdefault(client, _Share()).waiting.append(job)
            self._start(client)

    def _start(self, client: int) -> None:
        share = self._shares[client]
        if share.waiting and share.running < _COMPILES_A_CLIENT:
            share.running += 1
            self._lane.put([partial(self._run, client, share.waiting.popleft())])
        elif not share.running:
            del self._shares[client]

    def _run(self, client: int, job: Job) -> Answer:
        answer = job()
        with self._lock:
            self._shares[client].running -= 1
            self._start(client)
        return answer


class MaskWorker:
    def __init__(self, setup: Setup, tokenizer: str, channel: Channel, masks: mmap.mmap) -> None:
        self._setup = setup
        self._tokenizer = tokenizer
        self._channel = channel
        self._masks = masks
        self._mask_bytes = setup.mask_bytes
        self._tried: deque[int] = deque(maxlen=_TRIALS_REMEMBERED)
        self._streams: dict[int, _Stream] = {}
        self._free_indices = list(reversed(range(setup.mask_count)))
        self._sending, self._closing = threading.Lock(), threading.Lock()
        self._quick, self._slow = Lane(self._send), Lane(self._send)
        self._small, self._large = CompileQueue(Lane(self._send)), CompileQueue(Lane(self._send))

    def run(self) -> NoReturn:
        """Until the channel closes."""
        with suppress(ValueError):  # Each request will then be told the cause.
            _ = self._vocabulary
        threading.Thread(target=self._beat, daemon=True).start()
        self._channel.send([])
        while True:
            for message in self._channel.receive(wait=True):
                if isinstance(message, Advance):
                    self._advance(message.tokens)
                elif isinstance(message, Open):
                    self._streams[message.id] = stream = _Stream(message.id, message.constraint)
                    queue = self._large if stream.large else self._small
                    queue.put(message.client, self._job(stream, message.output_ids))
                else:
                    stream = self._streams.pop(message.id)
                    stream.closed = True
                    self._release(stream)

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        try:
            return LLTokenizer(self._tokenizer, eos_token=list(self._setup.eos_ids))  # It holds the GIL for a second.
        except ValueError as error:
            raise ValueError(f"this model's tokenizer is not supported: {error}") from error

    def _beat(self) -> None:
        while True:
            self._masks[-1] = (self._masks[-1] + 1) % 256
            time.sleep(HEARTBEAT_SECONDS / 2)

    def _advance(self, tokens: dict[int, int]) -> None:
        short = []
        for request_id, token in tokens.items():
            stream = self._streams[request_id]
            job = self._job(stream, [token])
            if stream.slow_masks or stream.last_seconds > _SHORT_SECONDS:
                (self._slow if stream.slow_masks else self._quick).put([job])
            else:
                short.append(job)
        for first in range(_SHORT_THREADS):
            self._quick.put(short[first::_SHORT_THREADS])

    def _job(self, stream: _Stream, tokens: list[int]) -> Job:
        stream.busy = True
        return partial(self._answer, stream, tokens)

    def _answer(self, stream: _Stream, tokens: list[int]) -> Answer:
        error = ""
        try:
            if not stream.closed:
                self._make_mask(stream, tokens)
        except BaseException as cause:  # Rank 0 waits for an answer, even to a panic in llguidance.
            reason = "it is nested too deeply" if isinstance(cause, RecursionError) else cause
            error = (
                f"{stream.constraint.field or stream.constraint.kind}: {reason}"[:_ERROR_CHARACTERS]
                .encode(errors="replace")
                .decode()
            )
        stream.busy = False
        if stream.closed:
            self._release(stream)
        return Answer(stream.id, stream.mask_index, error)

    def _make_mask(self, stream: _Stream, tokens: list[int]) -> None:
        if stream.matcher is None:
            compile = partial(Matcher, self._vocabulary, stream.constraint)
            if stream.large and (key := hash((stream.constraint.text, stream.constraint.parts))) not in self._tried:
                try_compiling(compile, lambda: stream.closed)
                self._tried.append(key)
            stream.matcher = compile()
            stream.mask_index = self._free_indices.pop()
        began = time.perf_counter()
        mask, size = stream.matcher.mask_after(tokens), self._mask_bytes
        stream.last_seconds = time.perf_counter() - began
        stream.slow_masks = _SLOW_MASKS if stream.last_seconds > _QUICK_SECONDS else max(stream.slow_masks - 1, 0)
        self._masks[stream.mask_index * size : (stream.mask_index + 1) * size] = mask[:size].ljust(size, b"\0")

    def _release(self, stream: _Stream) -> None:
        """Frees a closed stream's mask, once no thread can write to it."""
        with self._closing:
            if not stream.busy and stream.mask_index >= 0:
                self._free_indices.append(stream.mask_index)
                stream.mask_index = -1

    def _send(self, answers: list[Answer]) -> None:
        """Empties the list, to which other threads may be adding."""
        with self._sending:
            if taken := answers[:]:
                del answers[: len(taken)]
                self._channel.send(taken)


def main(setup: str, connection: str, memory: str, vocabulary: str) -> NoReturn:
    """The last three are descriptors."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.stack_size(_STACK_BYTES)
    channel = Channel(socket.socket(fileno=int(connection)), ToMaskWorker)
    with open(int(vocabulary), encoding="utf-8") as file:
        tokenizer = file.read()
    with suppress(ChannelClosed):
        MaskWorker(json.decode(setup, type=Setup), tokenizer, channel, mmap.mmap(int(memory), 0)).run()
    os._exit(0)  # Threads may be deep in a grammar.


if __name__ == "__main__":
    main(*sys.argv[1:])
