from oarlock.core.requests import Output
from oarlock.serving.text.reader import ReplyReader
from oarlock.serving.types import CompletionEvent, Logprobs


class Choice:
    """Gathers one request's outputs, as text too, until they are taken as one event."""

    def __init__(self, index: int, prompt_tokens: int, reader: ReplyReader | None) -> None:
        self._index = index
        self._prompt_tokens = prompt_tokens
        self._cached_tokens = 0
        self._reader = reader
        self._logprobs: Logprobs | None = None
        self._token_ids: list[int] = []
        self.unread = 0  # In entries, as api.limits counts them.
        self.finish: str | None = None

    def add(self, output: Output) -> None:
        self._cached_tokens = self._cached_tokens or output.cached_tokens
        if self._reader:
            count, self.finish = self._reader.read(output.token_ids, output.finish)
        else:
            count, self.finish = len(output.token_ids), output.finish
        self._token_ids += output.token_ids[:count]
        self.unread += count
        if output.logprobs:
            logprobs = self._logprobs = self._logprobs or Logprobs()
            logprobs.chosen.extend(output.logprobs[:count])
            for top in filter(None, (output.top_logprobs or [])[:count]):
                logprobs.add_top(top)
                self.unread += len(top)

    def take(self) -> CompletionEvent:
        reader = self._reader
        reasoning, text, tool_calls = reader.reply.take() if reader else ("", "", ())
        event = CompletionEvent(
            index=self._index,
            text=text,
            token_ids=self._token_ids,
            logprobs=self._logprobs,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            finish_reason=self.finish or "",
            matched_stop=reader.stops.stopped if reader else "",
            reasoning=reasoning,
            reasoning_tokens=reader.take_reasoning_tokens() if reader else 0,
            tool_calls=tool_calls,
        )
        self._logprobs, self._token_ids, self.unread = None, [], 0
        return event
