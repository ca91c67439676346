"""Logprobs in the shapes of OpenAI's APIs and vLLM's."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

from msgspec import Raw, json

from oarlock.serving.text.tokenizer import TextEncoder
from oarlock.serving.types import CompletionEvent, GenerateRequest, Logprobs, Scores

_LOWEST = -9999.0  # JSON has no infinity.

Rated = tuple[int, float, dict[int, float]]  # A token, its logprob, and the likeliest tokens at its position.


def rated(token_ids: list[int], logprobs: Logprobs | None) -> Iterator[Rated]:
    if logprobs:
        tops = chain(logprobs.top(), repeat(([], [])))
        for token, logprob, (ids, values) in zip(token_ids, logprobs.chosen, tops, strict=False):
            yield token, max(logprob, _LOWEST), {id: max(value, _LOWEST) for id, value in zip(ids, values, strict=True)}


def encoded(position: object) -> Raw:
    """A reply may have millions of entries. As objects they would be ten times the size, and hold up the last step."""
    return Raw(json.encode(position))


class TokenWriter:
    def __init__(self, encoder: TextEncoder, request: GenerateRequest, as_ids: bool = False) -> None:
        self.encoder = encoder
        self._as_ids = as_ids
        self._hidden_ids = encoder.special_ids if request.skip_special_tokens else frozenset()
        self._hides_stop = not request.include_stop_str_in_output

    def name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        data = self.encoder.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # Part of a character, as OpenAI writes it.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def shown_bytes(self, token: int) -> bytes:
        """What the token adds to a reply's text."""
        return b"" if token in self._hidden_ids else self.encoder.token_bytes(token)

    def entries(self, event: CompletionEvent) -> list[Raw]:
        """For Chat Completions and Responses."""
        stopped = self._hides_stop and event.finish_reason in ("stop", "tool_calls") and not event.matched_stop
        entries = []
        for count, (token, logprob, top) in enumerate(rated(event.token_ids, event.logprobs), 1):
            entry = self._entry(token, logprob) | {"top_logprobs": [self._entry(*each) for each in top.items()]}
            if stopped and count == len(event.token_ids):
                entry["bytes"] = []  # The text leaves out the token that stopped it.
            entries.append(encoded(entry))
        return entries

    def prompt_logprobs(self, prompt: Scores) -> list[Raw | None]:
        """vLLM's. The rank of a token that is not among the likeliest is unknown."""
        positions: list[Raw | None] = [None]
        for token, logprob, top in rated(prompt.token_ids[1:], prompt.logprobs):
            ranks = {each: rank for rank, each in enumerate(top, 1)}
            position = {
                each: {"logprob": value, "rank": ranks.get(each), "decoded_token": self.name(each)}
                for each, value in ({token: logprob} | top).items()
            }
            positions.append(encoded(position))
        return positions

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self.name(token), "logprob": logprob, "bytes": list(self.shown_bytes(token))}
