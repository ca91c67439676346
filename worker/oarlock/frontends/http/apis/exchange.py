"""One call of an API: the requests that its body makes, and the reply that their events make."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from oarlock.api.limits import MAX_REPLY_ENTRIES
from oarlock.frontends.http.apis.options import Options
from oarlock.frontends.http.body import json_line
from oarlock.serving.errors import CallError, InvalidArgument
from oarlock.serving.requests.admission import CallContext
from oarlock.serving.requests.generation import Generation
from oarlock.serving.service import Service
from oarlock.serving.types import CompletionEvent, GenerateRequest, Scores

Json = dict[str, Any]


class Exchange(ABC):
    """A subclass reads its body in __init__, and sets `requests`: one for each prompt."""

    method: ClassVar[str]  # In the metrics and the log.
    id_prefix: ClassVar[str]
    requests: list[GenerateRequest]
    prompt_entries = 0  # How many the reply has for each token of a prompt.

    def __init__(self, service: Service, fields: Json) -> None:
        assert service.model.encoder
        self._service = service
        self.encoder = service.model.encoder
        self.id = self.id_prefix + secrets.token_hex(16)
        self.created = int(time.time())
        self.model = service.model.name
        self.prompts: list[Scores] = []
        self.prompt_tokens = self.cached_tokens = self.output_tokens = self.reasoning_tokens = 0
        self.begun: set[int] = set()  # The choices that have been written.
        self._cached_of: dict[int, int] = {}  # By prompt.

    @abstractmethod
    def whole(self, events: list[CompletionEvent]) -> Json:
        """The reply, from each choice's only event, in order."""

    @abstractmethod
    def pieces(self, event: CompletionEvent) -> Iterable[bytes]:
        """What a stream sends for an event."""

    @abstractmethod
    def ending(self, error: CallError | None) -> Iterable[bytes]:
        """What a stream sends last."""

    @property
    def stream(self) -> bool:
        return self.requests[0].stream

    @property
    def choices(self) -> int:
        """Of each prompt."""
        return self.requests[0].n or 1

    def request(self, options: Options, **fields: Any) -> GenerateRequest:
        self.model = options.model or self.model
        return options.request(self._service, **fields)

    async def reply(self, call: CallContext) -> bytes:
        """The unstreamed reply, as JSON."""
        async with self.events(call) as stream:
            events = sorted([event async for event in stream], key=lambda event: event.index)
        logprobs = self.requests[0].logprobs
        _check_entries(self.prompt_tokens * self.prompt_entries + self.output_tokens * (1 + (logprobs or 0)))
        if logprobs is None and not self.prompt_entries:
            return msgspec.json.encode(self.whole(events))
        return await asyncio.to_thread(lambda: msgspec.json.encode(self.whole(events)))  # Objects for every token.

    async def chunk(self, event: CompletionEvent) -> bytes:
        """The streamed reply's next bytes, if the event adds any."""
        if self.prompt_entries and event.index not in self.begun:
            return await asyncio.to_thread(lambda: b"".join(self.pieces(event)))
        return b"".join(self.pieces(event))

    @asynccontextmanager
    async def events(self, call: CallContext) -> AsyncIterator[AsyncIterator[CompletionEvent]]:
        """Every prompt is checked before the block begins. Choices are numbered across prompts."""
        async with AsyncExitStack() as stack:
            starts = [stack.enter_async_context(self._service.generate(call, each)) for each in self.requests]
            generations = [await starts[0]] if len(starts) == 1 else await _all_or_first_error(starts)
            self.prompts = [generation.prompt for generation in generations]
            self.prompt_tokens = sum(len(prompt.token_ids) for prompt in self.prompts)
            _check_entries(self.prompt_tokens * self.prompt_entries)
            streams = [self._counted(generation, index) for index, generation in enumerate(generations)]
            async with aclosing(streams[0] if len(streams) == 1 else _merged(streams)) as events:
                yield events

    async def _counted(self, generation: Generation, prompt: int) -> AsyncGenerator[CompletionEvent]:
        async for event in generation:
            self.output_tokens += len(event.token_ids)
            self.reasoning_tokens += event.reasoning_tokens
            if not event.index and prompt not in self._cached_of:  # Later choices find what the first computed.
                self._cached_of[prompt] = event.cached_tokens
                self.cached_tokens += event.cached_tokens
            yield replace(event, index=prompt * self.choices + event.index) if prompt else event


def sse(data: Json, named: bool = False) -> bytes:
    """A server-sent event. A named one takes its name from its `type`."""
    line = b"data: %b\n\n" % json_line(data)
    return b"event: %b\n%b" % (data["type"].encode(), line) if named else line


def _check_entries(count: int) -> None:
    if count > MAX_REPLY_ENTRIES:
        raise InvalidArgument(f"the reply is too large: it has {count} entries, and the limit is {MAX_REPLY_ENTRIES}")


async def _all_or_first_error(starts: list[Any]) -> list[Generation]:
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(start) for start in starts]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def _merged(streams: list[AsyncGenerator[CompletionEvent]]) -> AsyncGenerator[CompletionEvent]:
    """Takes no more than an event ahead of its reader, so that a reader that stops is noticed."""
    queue: asyncio.Queue[CompletionEvent | Exception | None] = asyncio.Queue(1)

    async def relay(stream: AsyncGenerator[CompletionEvent]) -> None:
        try:
            async for event in stream:
                await queue.put(event)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    tasks = [asyncio.create_task(relay(stream)) for stream in streams]
    try:
        for _ in tasks:
            while item := await queue.get():
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()
