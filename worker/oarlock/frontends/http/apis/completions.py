"""OpenAI's Completions."""

import codecs
from collections.abc import Iterable
from typing import Any, ClassVar

from msgspec import Raw

from oarlock.api.limits import MAX_CHOICES
from oarlock.frontends.http.apis.choices import ChoicesExchange
from oarlock.frontends.http.apis.exchange import Json
from oarlock.frontends.http.apis.logprobs import Rated, TokenWriter, encoded, rated
from oarlock.frontends.http.apis.options import Options, format_schema
from oarlock.frontends.http.body import typed
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.requests.checks import check_count
from oarlock.serving.service import Service
from oarlock.serving.types import CompletionEvent, Scores


class _Body(Options, kw_only=True):
    neutral: ClassVar[dict[str, Any]] = Options.neutral | {"suffix": ""}

    prompt: str | list[Any]
    n: int | None = None
    max_tokens: int | None = None
    echo: bool = False
    logprobs: int | bool | None = None
    prompt_logprobs: int | None = None
    response_format: dict[str, Any] | None = None
    stream_options: dict[str, Any] = {}
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def prompts(self) -> list[dict[str, Any]]:
        """Each one's field."""
        if isinstance(self.prompt, str):
            return [{"prompt": self.prompt}]
        if not self.prompt or [] in self.prompt[:MAX_CHOICES]:
            raise InvalidArgument("prompt has an empty list")
        if isinstance(self.prompt[0], int):
            return [{"token_ids": typed("prompt", self.prompt, list[int])}]
        check_count("prompt", self.prompt, MAX_CHOICES)
        if isinstance(self.prompt[0], str):
            return [{"prompt": text} for text in typed("prompt", self.prompt, list[str])]
        return [{"token_ids": token_ids} for token_ids in typed("prompt", self.prompt, list[list[int]])]


class TextCompletion(ChoicesExchange):
    method, id_prefix = "http.Completions", "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, fields: Json) -> None:
        super().__init__(service, fields)
        body = _Body.read(fields)
        logprobs = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
        scored = body.prompt_logprobs
        self._echo, self._lists_prompt_logprobs = body.echo, scored is not None
        if body.echo and scored is not None and logprobs not in (None, scored):
            raise InvalidArgument("with echo, prompt_logprobs and logprobs must be equal")
        if body.echo and scored is None and (logprobs is not None or body.max_tokens == 0):
            scored = logprobs or 0
        shared = {
            "n": body.n,
            "max_tokens": body.max_tokens,
            "logprobs": logprobs,
            "prompt_logprobs": scored,
            "json_schema": format_schema("response_format", body.response_format),
        }
        self.requests = [self.request(body, **shared, **prompt) for prompt in body.prompts()]
        if body.echo or body.return_token_ids or scored is not None:
            self.prompt_entries = self.choices * (1 + (scored or 0))
        self._columns: dict[int, _LogprobColumns] = {}  # By choice.
        self.read_reply_options(body)

    def choice(self, event: CompletionEvent, first: bool) -> Json:
        request, prompt = self.requests[event.index // self.choices], self.prompts[event.index // self.choices]
        choice: Json = {"index": event.index, "text": event.text, "logprobs": None}
        echo = None
        if first and self._echo:
            echo = self.encoder.decode(prompt.token_ids) if request.prompt is None else request.prompt
            choice["text"] = echo + event.text
        if request.logprobs is not None:
            if first:
                self._columns[event.index] = _LogprobColumns(self.tokens)
            columns = self._columns[event.index]
            if echo is not None:
                columns.add_prompt(prompt, echo)
            columns.add_output(rated(event.token_ids, event.logprobs))
            choice["logprobs"] = columns.take()
        if first and self.return_token_ids:
            choice["prompt_token_ids"] = prompt.token_ids
        if first and self._lists_prompt_logprobs:
            choice["prompt_logprobs"] = self.tokens.prompt_logprobs(prompt)
        return choice


class _LogprobColumns:
    """One choice's logprobs as parallel lists, with each token's offset in characters."""

    def __init__(self, tokens: TokenWriter) -> None:
        self._tokens = tokens
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._offset = 0
        self._rows: list[tuple[str, float | None, Raw | None, int]] = []

    def add_prompt(self, prompt: Scores, text: str) -> None:
        """The text may lack a BOS, or a first space, that the tokenizer added."""
        self._rows.append((self._tokens.name(prompt.token_ids[0]), None, None, 0))
        self._pass_in(text, prompt.token_ids[0])
        for position in rated(prompt.token_ids[1:], prompt.logprobs):
            self._add(*position)
            self._pass_in(text, position[0])
        self._offset = len(text)

    def add_output(self, positions: Iterable[Rated]) -> None:
        for position in positions:
            self._add(*position)
            self._offset += len(self._decode(self._tokens.shown_bytes(position[0])))

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _add(self, token: int, logprob: float, top: dict[int, float]) -> None:
        named: dict[str, float] = {}
        for each, value in (top | {token: logprob}).items():
            named.setdefault(self._tokens.name(each), value)  # Of two tokens with one text, the likelier stands.
        self._rows.append((self._tokens.name(token), logprob, encoded(named), self._offset))

    def _pass_in(self, text: str, token: int) -> None:
        piece = self._decode(self._tokens.encoder.token_bytes(token))
        found = (each for each in (piece, piece.removeprefix(" ")) if text.startswith(each, self._offset))
        self._offset += len(next(found, ""))
