from oarlock.core.requests import Output
from oarlock.serving.text.detokenizer import Detokenizer
from oarlock.serving.text.stops import StopFilter
from oarlock.serving.types import CompletionEvent, Logprobs


class Choice:
    """Gathers one request's outputs, as text too, until they are taken as one event."""

    def __init__(
        self,
        index: int,
        prompt_tokens: int,
        detokenizer: Detokenizer | None,
        stops: list[str],
        min_tokens: int = 0,
        include_stop: bool = False,
    ) -> None:
        self._index = index
        self._prompt_tokens = prompt_tokens
        self._cached_tokens = 0
        self._detokenizer = detokenizer
        self._stops = StopFilter(stops)
        self._unstoppable = min_tokens  # How many more tokens' text no stop string is looked for in.
        self._include_stop = include_stop
        self._logprobs: Logprobs | None = None
        self._token_ids: list[int] = []
        self._pieces: list[str] = []
        self.unread = 0  # In entries, as api.limits counts them.
        self.finish: str | None = None

    def add(self, output: Output) -> None:
        self.finish = output.finish
        self._cached_tokens = self._cached_tokens or output.cached_tokens
        count = self._add_text(self._detokenizer, output) if self._detokenizer else len(output.token_ids)
        if self._include_stop:
            self._pieces.append(self._stops.stopped)
        self._token_ids += output.token_ids[:count]
        self.unread += count
        if output.logprobs:
            logprobs = self._logprobs = self._logprobs or Logprobs()
            logprobs.chosen.extend(output.logprobs[:count])
            for top in filter(None, (output.top_logprobs or [])[:count]):
                logprobs.add_top(top)
                self.unread += len(top)

    def take(self) -> CompletionEvent:
        event = CompletionEvent(
            index=self._index,
            text="".join(self._pieces),
            token_ids=self._token_ids,
            logprobs=self._logprobs,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            finish_reason=self.finish or "",
            matched_stop=self._stops.stopped,
        )
        self._logprobs, self._token_ids, self._pieces, self.unread = None, [], [], 0
        return event

    def _add_text(self, detokenizer: Detokenizer, output: Output) -> int:
        """Returns how many of the tokens count: none do after a stop string."""
        stops = self._stops
        shown = output.token_ids[:-1] if output.finish == "stop" and not self._include_stop else output.token_ids
        for count, token in enumerate(shown, 1):
            piece = detokenizer.step(token)
            self._pieces.append(piece if self._unstoppable > 0 else stops.feed(piece))
            self._unstoppable -= 1
            if stops.stopped:
                self.finish = "stop"
                return count
        if output.finish:
            self._pieces += (stops.feed(detokenizer.finish()), stops.held)
            if stops.stopped:
                self.finish = "stop"
        return len(output.token_ids)
