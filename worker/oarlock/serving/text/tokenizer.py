"""Text to token ids, exactly as transformers gives them."""

import re
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

from oarlock.serving.errors import ContextExceeded, InvalidArgument

_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
# A byte-level vocabulary writes the bytes that do not print as the characters from U+0100 on.
_BYTE_OF_CHARACTER = dict(enumerate([*range(33), *range(127, 161), 173], 256))
_WINDOW_CHARACTERS = 1 << 16
_SPARE_TOKENS = 16  # For each window, whose edge may split a word.
_MARKS_AT_ONCE = 256

Check = Callable[[], None]  # Raises if the work is no longer wanted.


class TextEncoder:
    """Encoding may take seconds, and releases the GIL meanwhile."""

    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self.tokenizer: Tokenizer = pretrained.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.token_limit: int = max(self.tokenizer.get_vocab().values(), default=-1) + 1
        self.eos_id: int | None = pretrained.eos_token_id
        added = self.tokenizer.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._added_ids = frozenset(added)
        self._bos: str | None = pretrained.bos_token
        self._byte_level = bool(self.tokenizer.decoder and self.tokenizer.decoder.decode(["aĠa"]) == "a a")

    def encode_prompt(
        self, prompt: str, context: int, add_special_tokens: bool | None = None, check: Check = lambda: None
    ) -> list[int]:
        """Special tokens in a prompt count as such, so a caller can apply a template of its own."""
        if add_special_tokens is None:
            add_special_tokens = not (self._bos and prompt.startswith(self._bos))
        self._check_length("prompt", prompt, context, check)
        return self._encode("prompt", prompt, add_special_tokens)

    def encode_chat(self, chat: str, context: int, add_special_tokens: bool, check: Check) -> list[int]:
        """`chat` is from ChatTemplate, with marks around what must stay text."""
        from transformers.utils.chat_template_utils import _CONTROL_TOKEN_END, _CONTROL_TOKEN_START, encode_marked_chat

        if _CONTROL_TOKEN_START not in chat and _CONTROL_TOKEN_END not in chat:
            self._check_length("messages", chat, context, check)
            return self._encode("messages", chat, add_special_tokens)
        self._check_length(
            "messages", chat.replace(_CONTROL_TOKEN_START, "").replace(_CONTROL_TOKEN_END, ""), context, check
        )
        token_ids = self._encode("messages", "", add_special_tokens)
        first, *marked = chat.split(_CONTROL_TOKEN_START)
        for start in range(0, len(marked) or 1, _MARKS_AT_ONCE):  # Each mark costs Python's time.
            check()
            if len(token_ids) > context:
                raise _too_long("messages", context)
            piece = _CONTROL_TOKEN_START.join(["" if start else first, *marked[start : start + _MARKS_AT_ONCE]])
            try:
                token_ids += encode_marked_chat(self.pretrained, piece)
            except ValueError as error:
                raise InvalidArgument(f"messages have a special token that cannot stay text: {error}") from error
            except TypeError as error:
                raise _not_unicode("messages") from error
        return token_ids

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

    def _check_length(self, field: str, text: str, context: int, check: Check) -> None:
        """Counts a huge text's tokens a window at a time, so that refusing it or giving it up costs little."""
        tokens = 0
        for start in range(0, len(text) if len(text) > max(8 * context, _WINDOW_CHARACTERS) else 0, _WINDOW_CHARACTERS):
            check()
            tokens += len(self._encode(field, text[start : start + _WINDOW_CHARACTERS], False)) - _SPARE_TOKENS
            if tokens > context:
                raise _too_long(field, context)
        check()

    def _encode(self, field: str, text: str, add_special_tokens: bool) -> list[int]:
        try:
            [encoding] = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError) as error:
            raise _not_unicode(field) from error
        return list(encoding.ids)


def _too_long(field: str, context: int) -> ContextExceeded:
    return ContextExceeded(f"{field} is far longer than the context of {context} tokens", context)


def _not_unicode(field: str) -> InvalidArgument:
    return InvalidArgument(f"{field} has half of a surrogate pair, which is not text")
