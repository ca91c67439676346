"""One request's place in its constraint."""

import json
import re
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from oarlock.core.files import read_json
from oarlock.core.requests import Constraint
from oarlock.grammar.gbnf import to_lark
from oarlock.grammar.messages import Setup
from oarlock.grammar.schema import enforceable

# Enough for one line or for indented lines. Given any amount, a model may write nothing else.
_JSON_WHITESPACE = r" |\n[ \t]{0,32}"
_ESCAPES = {code: f"\\x{code:02x}" for code in range(128) if not chr(code).isalnum()}
_LARK_START = re.compile(r"^[ \t]*(start[ \t]*:(?!:)|%llguidance)", re.MULTILINE)
_LIMITS = LLParserLimits(verbose_errors=False)


def read_vocabulary(setup: Setup) -> LLTokenizer:
    """It holds the GIL, for up to a second."""
    tokenizer = read_json(Path(setup.folder, "tokenizer.json")) | {"truncation": None, "padding": None}
    return LLTokenizer(json.dumps(tokenizer), eos_token=list(setup.eos_ids))


class Matcher:
    """Raises ValueError with the cause, for a constraint that is invalid or has become too complex."""

    def __init__(self, vocabulary: LLTokenizer, constraint: Constraint) -> None:
        self._matcher = LLMatcher(vocabulary, _translate(constraint), log_level=0, limits=_LIMITS)
        self._check()
        if warnings := self._matcher.get_grammar_warnings():  # Each is of something that would not be enforced.
            raise ValueError(warnings[0])

    def mask_after(self, tokens: list[int]) -> bytes:
        """A complete output's mask has the end-of-sequence tokens."""
        for token in tokens:  # Singly, since that call holds the GIL.
            self._matcher.consume_token(token)
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def _check(self) -> None:
        if error := self._matcher.get_error():
            dead_end = error.startswith("NoExtension")
            raise ValueError("no text can match it" if dead_end else error.removesuffix("<non-verbose/>").strip())


def _translate(constraint: Constraint) -> str:
    kind, text = constraint.kind, constraint.text
    if kind == "json_schema":
        schema = enforceable(json.loads(text))
        whole = {"allOf": [schema]} if isinstance(schema, bool) else schema  # Only an object can carry options.
        return LLMatcher.grammar_from_json_schema(json.dumps(whole), {"whitespace_pattern": _JSON_WHITESPACE})
    if kind == "grammar":
        return text if _LARK_START.search(text) else to_lark(text)
    if kind == "choices":
        text = "|".join(choice.translate(_ESCAPES) for choice in json.loads(text))
    return LLMatcher.grammar_from_regex(text)
