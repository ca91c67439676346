"""One choice's tokens to its reasoning, text and tool calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from oarlock.serving.syntax.cursor import Cursor, Reads
from oarlock.serving.syntax.markers import Markers
from oarlock.serving.syntax.reply import Reply, Tools
from oarlock.serving.text.detokenizer import Detokenizer
from oarlock.serving.text.stops import StopFilter
from oarlock.serving.text.tokenizer import TextEncoder
from oarlock.serving.types import GenerateRequest

_NO_MARKERS = Markers({})


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """How to read the replies to one prompt. By default, as plain text."""

    parse: Callable[[Cursor, Reply], Reads[None]] | None = None
    markers: Markers = _NO_MARKERS
    tools: Tools = field(default_factory=dict)
    new_id: Callable[[str, int], str] = lambda name, index: ""


class ReplyReader:
    """It takes one token at a time, so how tokens were grouped on their way here changes nothing."""

    def __init__(
        self,
        encoder: TextEncoder,
        format: ReplyFormat,
        request: GenerateRequest,
        prompt: list[int],
        stops: Sequence[str],
    ) -> None:
        self.stops = StopFilter(stops, request.include_stop_str_in_output)
        self.reply = reply = Reply(
            format.markers,
            self.stops,
            format.tools,
            format.new_id,
            request.parallel_tool_calls,
            request.skip_special_tokens,
        )
        self._reasoning_tokens = 0
        self._shows_stop_token = request.include_stop_str_in_output
        self._encoder = encoder
        self._detokenizer = Detokenizer(encoder.tokenizer, encoder.special_ids, prompt)
        self._symbols = format.markers.symbols
        self._shown_ids = frozenset() if request.skip_special_tokens else encoder.special_ids
        self._unstoppable = request.min_tokens  # How many more tokens' text no stop string is looked for in.
        self._cursor = Cursor(format.markers)
        self._parser = format.parse(self._cursor, reply) if format.parse else None
        self._parse("")

    def read(self, token_ids: list[int], finish: str | None) -> tuple[int, str | None]:
        """Returns how many of the tokens count (none after a stop string do), and why the reply ended if it has."""
        reply, count = self.reply, len(token_ids)
        for read, token in enumerate(
            token_ids[:-1] if finish == "stop" and not self._shows_stop_token else token_ids, 1
        ):
            self._step(token)
            if reply.complete:
                count, finish = read, "stop"
                break
        if not finish:
            return count, None
        self._cursor.ended, self._cursor.cut = True, finish != "stop"
        self._parse(self._detokenizer.finish())
        reply.finish()
        if self.stops.stopped:
            return count, "stop"
        return count, "tool_calls" if reply.calls and finish == "stop" else finish

    def take_reasoning_tokens(self) -> int:
        taken, self._reasoning_tokens = self._reasoning_tokens, 0
        return taken

    def _step(self, token: int) -> None:
        self.stops.dormant = self._unstoppable > 0
        self._unstoppable -= 1
        if token in self._symbols:
            text = self._detokenizer.interrupt() + self._symbols[token]
        elif token in self._shown_ids:
            text = self._detokenizer.interrupt() + self._encoder.decode([token])
        else:
            text = self._detokenizer.step(token)
        was_thinking = self.reply.thinking
        self._parse(text)
        self._reasoning_tokens += was_thinking and self.reply.thinking

    def _parse(self, text: str) -> None:
        if self._parser:
            self._cursor.feed(text)
            next(self._parser, None)
        else:
            self.reply.say(text)
