"""The strings that give a reply its structure, and the tokens that write them."""

import re
from collections.abc import Iterable, Mapping

# Decoded text has no surrogates. So where one stands for each marker token, no spelling of it can pass for the token.
_FIRST_SYMBOL = 0xD800


class Needles:
    """Finds the first of some markers in a text."""

    def __init__(self, marker_of: dict[str, str]) -> None:
        self.marker_of = marker_of  # By how each appears in the text.
        self.whole = re.compile(_any_of(marker_of))
        starts = _any_of({text[:end] for text in marker_of for end in range(1, len(text))})
        initials = _any_of({text[0] for text in marker_of})
        self.whole_or_begun = re.compile(rf"(?={initials})(?:(?P<begun>{starts})\Z|{self.whole.pattern})")


class Markers:
    """A marker counts only as its token, where the tokenizer has one. Spelt in ordinary tokens, it is then text."""

    def __init__(self, added_tokens: Mapping[str, int], special_ids: frozenset[int] = frozenset()) -> None:
        self._ids = added_tokens
        self._tokens = re.compile(f"({_any_of(added_tokens)})")
        self.symbols = {token_id: chr(code) for code, token_id in enumerate(added_tokens.values(), _FIRST_SYMBOL)}
        self.spellings = {ord(self.symbols[token_id]): text for text, token_id in added_tokens.items()}
        self.visible_spellings = self.spellings | {ord(self.symbols[i]): "" for i in special_ids & self.symbols.keys()}
        self._needles: dict[tuple[str, ...], Needles] = {}

    def split(self, marker: str) -> list[str | int]:
        """Into text and token ids."""
        pieces = self._tokens.split(marker)
        return [self._ids[piece] if index % 2 else piece for index, piece in enumerate(pieces) if piece]

    def symbolic(self, marker: str) -> str:
        """As it appears to a parser."""
        return "".join(self.symbols[piece] if isinstance(piece, int) else piece for piece in self.split(marker))

    def needles(self, markers: tuple[str, ...]) -> Needles:
        if markers not in self._needles:
            self._needles[markers] = Needles({self.symbolic(marker): marker for marker in markers if marker})
        return self._needles[markers]


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
