"""Everything about how one checkpoint's chats are written and its replies are read."""

import json
import logging
from pathlib import Path
from typing import Any

import msgspec

from oarlock.core.errors import CheckpointError, StartupError
from oarlock.core.files import read_json
from oarlock.core.settings import Settings
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.syntax.catalog import choose_syntax
from oarlock.serving.syntax.markers import Markers
from oarlock.serving.text.template import read_templates
from oarlock.serving.text.tokenizer import TextEncoder

log = logging.getLogger(__name__)


class ChatFormat:
    def __init__(self, encoder: TextEncoder, folder: Path, settings: Settings) -> None:
        try:
            self.template, self.tool_template = read_templates(encoder.pretrained, template_defaults(settings))
        except InvalidArgument as error:
            raise StartupError(str(error)) from error
        added, special_ids = encoder.added_tokens, encoder.special_ids
        source = self.tool_template.source + self.tool_template.example if self.tool_template else ""
        family = str(read_json(folder / "config.json").get("model_type", ""))
        declared = encoder.pretrained.response_template
        try:
            self.syntax = choose_syntax(settings, declared, source, family, added, special_ids)
        except (ValueError, TypeError, AttributeError) as error:
            raise CheckpointError(f"tokenizer_config.json: response_template is not valid: {error}") from error
        own_ids = frozenset(self.syntax.markers.symbols)
        # The tokens that no grammar's text matches. llguidance counts any added token in angle brackets.
        control_ids = special_ids | own_ids | {i for text, i in added.items() if text[0] + text[-1] == "<>"}
        self.control_markers = Markers({text: i for text, i in added.items() if i in control_ids})
        self.vocabulary = _with_special_tokens(encoder.tokenizer.to_str(), own_ids)  # For the mask worker.

    def announce(self) -> None:
        log.info("Chats are read with %s", self.syntax)
        if self.syntax.calls and self.tool_template and "tools" not in self.tool_template.variables:
            log.warning("The chat template does not list tools: describe them in a message, or give --chat-template")


def template_defaults(settings: Settings) -> dict[str, Any]:
    try:
        return msgspec.json.decode(settings.default_chat_template_kwargs or "{}", type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise StartupError(f"--default-chat-template-kwargs must be a JSON object: {error}") from error


def _with_special_tokens(tokenizer: str, token_ids: frozenset[int]) -> bytes:
    parts = msgspec.json.decode(tokenizer, type=dict[str, msgspec.Raw])
    added = json.loads(bytes(parts["added_tokens"]))
    added = [token | {"special": token["special"] or token["id"] in token_ids} for token in added]
    return msgspec.json.encode({**parts, "added_tokens": added})
