"""A checkpoint's chat template, run in a sandbox with the helpers that such templates expect."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from oarlock.core.errors import CheckpointError
from oarlock.serving.errors import InvalidArgument


class _GenerationBlock(Extension):
    """{% generation %} marks the assistant's words for training. Here only its body matters."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML.


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": time.strftime}
        try:
            self._template = environment.from_string(source, {**named_tokens, **helpers})
        except TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template is broken at line {error.lineno}: {error.message}") from error

    def render(self, messages: list[dict[str, str]], open_reply: bool) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=open_reply, tools=None, documents=None
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidArgument(f"messages were refused by the chat template: {error}") from error


def read_template_source(folder: Path, tokenizer_config: Mapping[str, Any], override: str | None) -> str | None:
    file = Path(override) if override else folder / "chat_template.jinja"
    if override or file.exists():
        try:
            return file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"cannot read the chat template {file}: {error}") from error
    match tokenizer_config.get("chat_template"):
        case None:
            return None
        case str(source):
            return source
        case list(variants):
            for variant in variants:
                match variant:
                    case {"name": "default", "template": str(source)}:
                        return source
    raise CheckpointError("tokenizer_config.json: chat_template is neither text nor a list with a default")
