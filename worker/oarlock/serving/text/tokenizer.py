"""Prompts and chats to token ids."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from oarlock.core.errors import CheckpointError
from oarlock.core.files import read_json
from oarlock.serving.errors import ContextExceeded, InvalidArgument
from oarlock.serving.text.template import ChatTemplate, read_template_source

# Two Unicode noncharacters. Put inside a special token's text, they hide it from the tokenizer's search for special
# tokens, which comes first; the normalizer then removes them, and what is left is tokenized as ordinary text.
_BREAK = "\ufdd0\ufdef"

_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes the bytes that do not print as the characters from U+0100 on.
_BYTE_OF_CHARACTER = dict(enumerate([*range(33), *range(127, 161), 173], 256))


class TextEncoder:
    """Its methods may take seconds, and release the GIL meanwhile."""

    def __init__(self, folder: Path, template_file: str | None) -> None:
        self.tokenizer = _read_tokenizer(folder / "tokenizer.json")
        self.token_limit: int = max(self.tokenizer.get_vocab().values(), default=-1) + 1
        added = self.tokenizer.get_added_tokens_decoder()
        self._special = {token_id: token for token_id, token in added.items() if token.special}
        self.special_ids = frozenset(self._special)
        self._added_ids = frozenset(added)
        self._byte_level = bool(self.tokenizer.decoder and self.tokenizer.decoder.decode(["aĠa"]) == "a a")

        config: dict[str, Any] = {}
        for file in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
            if file.exists():
                config |= {key: value for key, value in read_json(file).items() if value is not None}
        named = _named_tokens(config)
        self._bos = named.get("bos_token")
        self.eos_id: int | None = self.tokenizer.token_to_id(named["eos_token"]) if "eos_token" in named else None
        source = read_template_source(folder, config, template_file)
        self.template = ChatTemplate(source, named) if source else None

    def encode_prompt(self, prompt: str, context: int) -> list[int]:
        """Special tokens in a prompt count as such, so a caller can apply a template of its own."""
        has_bos = bool(self._bos and prompt.startswith(self._bos))
        return self._encode("prompt", prompt, context, add_special_tokens=not has_bos)

    def encode_chat(self, messages: Iterable[tuple[str, str]], context: int, open_reply: bool) -> list[int]:
        """Takes (role, content) pairs. Only the template writes special tokens, BOS included."""
        if self.template is None:
            raise InvalidArgument("messages need a chat template, and this model has none; see --chat-template")
        plain = [{"role": self.as_text(role), "content": self.as_text(content)} for role, content in messages]
        return self._encode("messages", self.template.render(plain, open_reply), context, add_special_tokens=False)

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        text: str = self.tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. It may be part of a character."""
        piece: str = self.tokenizer.id_to_token(token_id) or ""
        if token_id in self._added_ids:
            return piece.encode()
        if self._byte_level:
            return piece.translate(_BYTE_OF_CHARACTER).encode("latin-1", errors="replace")
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def as_text(self, text: str) -> str:
        """Marks it so that `tokenizer` finds no special token in it."""
        text = text.replace(_BREAK, _BREAK[0] + " " + _BREAK[1])
        for token in self._special.values():
            special = token.content
            if special in text:
                if token.normalized or len(special) == 1:  # No break survives, or fits.
                    raise InvalidArgument(f"messages contain {special}, which this tokenizer cannot treat as text")
                text = text.replace(special, special[0] + _BREAK + special[1:])
        return text

    def _encode(self, field: str, text: str, context: int, add_special_tokens: bool) -> list[int]:
        """Tries growing prefixes, so that refusing a huge text costs about as much as accepting a long one."""
        characters = 16 * context
        while True:
            [encoding] = self.tokenizer.encode_batch_fast([text[:characters]], add_special_tokens=add_special_tokens)
            if characters >= len(text):
                return list(encoding.ids)
            if len(encoding) > 2 * context:  # The margin covers a word that the cut has split.
                raise ContextExceeded(f"{field} is far longer than the context of {context} tokens", context)
            characters *= 4


def _read_tokenizer(file: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(f"cannot read {file}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
    return tokenizer


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like. Older files give each as an object."""
    named = {}
    for key, value in config.items():
        match value:
            case str(text) | {"content": str(text)} if key.endswith("_token"):
                named[key] = text
    return named
