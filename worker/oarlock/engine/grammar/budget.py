"""Ends a model's reasoning once it has spent its tokens, by allowing only the marker that closes it."""

from llguidance import LLTokenizer

from oarlock.core.requests import ThinkingBudget

_TAIL_BYTES = 256


class Budget:
    def __init__(self, vocabulary: LLTokenizer, budget: ThinkingBudget) -> None:
        self._vocabulary = vocabulary
        self._left = budget.tokens
        self._thinking, self._reopens = budget.begun, budget.reopens
        self._may_open = budget.reopens or not budget.begun
        self._open = b"".join(map(self._bytes, budget.open))
        self._close = self._bytes(budget.close[0])
        self._closing_ids = [
            token
            for piece in budget.close
            for token in ([piece] if isinstance(piece, int) else vocabulary.greedy_tokenize(piece))
        ]
        self._forced = 0  # How many of them have been drawn.
        self._tail = b""

    def narrow(self, tokens: list[int], mask: bytes) -> bytes:
        """Takes the tokens since the last call. A grammar allows the marker only between characters."""
        for token in tokens:
            self._advance(token)
        if not self._thinking or self._left > 0:
            return mask
        index, bit = divmod(self._closing_ids[self._forced], 8)
        return bytes(index) + bytes([1 << bit]) if mask[index] >> bit & 1 else mask

    def _advance(self, token: int) -> None:
        if self._thinking and self._left <= 0 and token == self._closing_ids[self._forced]:
            self._forced = (self._forced + 1) % len(self._closing_ids)
            self._thinking, self._tail = bool(self._forced), b""
        elif self._thinking or self._may_open:
            self._tail = self._tail[-_TAIL_BYTES:] + self._bytes(token)
            self._left -= self._thinking
            if (self._close if self._thinking else self._open) in self._tail:
                self._thinking, self._tail = not self._thinking, b""
            if self._thinking or not self._open.startswith(self._tail.lstrip()):
                self._may_open = self._reopens

    def _bytes(self, piece: str | int) -> bytes:
        """A marker's token differs from any spelling of it, by a byte that UTF-8 never has."""
        if isinstance(piece, str):
            return piece.encode()
        return b"\xff" * self._vocabulary.is_special_token(piece) + self._vocabulary.decode_bytes([piece])
