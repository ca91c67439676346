"""Token ids to text, one token at a time."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 8
_MAX_WAITING = 64  # Each step decodes every waiting token again, so endless invalid bytes must not pile up.


class Detokenizer:
    """Yields the text that continues a prompt, in whole characters and without special tokens."""

    def __init__(self, tokenizer: Tokenizer, special_ids: frozenset[int], prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._special_ids = special_ids
        self._restart(prompt)

    def _restart(self, tokens: list[int]) -> None:
        """Whether a word starts with a space depends on there being text before it, so begin with a little."""
        recent = tokens[-_CONTEXT_TOKENS:]
        runs = (recent[start:end] for end in range(len(recent), 0, -1) for start in reversed(range(end)))
        # DecodeStream would repeat a beginning that ends in half a character.
        self._before = next((run for run in runs if (text := self._decode(run)) and text[-1] != _REPLACEMENT), [])
        self._waiting: list[int] = []
        self._stream = DecodeStream(self._before, skip_special_tokens=True)

    def step(self, token: int) -> str:
        if token in self._special_ids:
            return ""
        waiting = self._waiting
        waiting.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # An invalid byte has changed how the bytes before it decode, but those are already sent.
            return self._skip_waiting()
        if text is None:
            return self._skip_waiting() if len(waiting) >= _MAX_WAITING else ""
        self._before, self._waiting = waiting, []
        return text

    def finish(self) -> str:
        """What is still waiting, less a character that was cut short."""
        return self._waiting_text().rstrip(_REPLACEMENT) if self._waiting else ""

    def interrupt(self) -> str:
        """As `finish`, before a token whose text the caller deals with."""
        if not self._waiting:
            return ""
        text = self.finish()
        self._restart(self._before)
        return text

    def _skip_waiting(self) -> str:
        text = self._waiting_text()
        self._restart(self._waiting)
        return text

    def _waiting_text(self) -> str:
        before, both = self._decode(self._before), self._decode(self._before + self._waiting)
        return both[len(before) :] if both.startswith(before) else self._decode(self._waiting)

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return text
