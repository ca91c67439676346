"""What Chat Completions and Completions share: a list of choices, streamed as unnamed chunks."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from oarlock.frontends.http.apis.exchange import Exchange, Json, sse
from oarlock.frontends.http.apis.logprobs import TokenWriter
from oarlock.frontends.http.body import Body
from oarlock.frontends.http.errors import openai_error
from oarlock.serving.errors import CallError
from oarlock.serving.types import CompletionEvent


class _StreamOptions(Body):
    harmless: ClassVar[frozenset[str]] = frozenset(["include_obfuscation"])

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesExchange(Exchange):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def read_reply_options(self, body: Any) -> None:
        self.tokens = TokenWriter(self.encoder, self.requests[0], body.return_tokens_as_token_ids)
        self.return_token_ids: bool = body.return_token_ids
        self._stream_options = _StreamOptions.read(body.stream_options, "stream_options")

    @abstractmethod
    def choice(self, event: CompletionEvent, first: bool) -> Json:
        """The fields that are the API's own."""

    def prompt_fields(self) -> Json:
        """What a reply, or its first chunk, has beside its choices."""
        return {}

    def whole(self, events: list[CompletionEvent]) -> Json:
        reply = self._envelope(self.whole_object, [self._choice(event) for event in events])
        return reply | {"usage": self._usage()} | self.prompt_fields()

    def pieces(self, event: CompletionEvent) -> Iterable[bytes]:
        says = event.text or event.reasoning or event.tool_calls or event.finish_reason or event.logprobs
        if not (says or self.return_token_ids or event.index not in self.begun):
            return ()
        prompt_fields = {} if self.begun else self.prompt_fields()
        chunk = self._envelope(self.chunk_object, [self._choice(event)]) | prompt_fields
        if self._stream_options.include_usage:
            chunk["usage"] = self._usage() if self._stream_options.continuous_usage_stats else None
        return (sse(chunk),)

    def ending(self, error: CallError | None) -> Iterator[bytes]:
        if error:
            yield sse(openai_error(error))
        elif self._stream_options.include_usage:
            yield sse(self._envelope(self.chunk_object, []) | {"usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _choice(self, event: CompletionEvent) -> Json:
        choice = self.choice(event, first=event.index not in self.begun)
        self.begun.add(event.index)
        choice["finish_reason"] = event.finish_reason or None
        if event.matched_stop:
            choice["stop_reason"] = event.matched_stop
        if self.return_token_ids:
            choice["token_ids"] = event.token_ids
        return choice

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
