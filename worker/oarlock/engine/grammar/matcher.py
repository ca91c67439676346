"""One request's place in its constraint."""

import json
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from oarlock.core.arithmetic import ceil_div
from oarlock.core.requests import Constraint
from oarlock.core.schema import enforceable, escape_regex
from oarlock.engine.grammar.budget import Budget
from oarlock.engine.grammar.gbnf import to_lark

# Enough for one line or for indented lines. Given any amount, a model may write nothing else.
_JSON_WHITESPACE = r" |\n[ \t]{0,32}"
_LARK_START = re.compile(r"^[ \t]*(start[ \t]*:(?!:)|%llguidance)", re.MULTILINE)
# Or fixed text would be forced as the tokenizer splits it, which turns "</s>" into the token that ends the output.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
# An error's listing is of our Lark, as is its place where that is the first rule's body.
_CLUTTER = re.compile(r"^at 1\(8\): |\n +\d+ \| .*|\s*<non-verbose/>", re.DOTALL)
_LIMITS = LLParserLimits(verbose_errors=False)


class Matcher:
    """Raises ValueError with the cause, for a constraint that is invalid or has become too complex."""

    def __init__(self, vocabulary: LLTokenizer, constraint: Constraint) -> None:
        self._budget = Budget(vocabulary, constraint.budget) if constraint.budget else None
        self._vocab_size = vocabulary.vocab_size
        self._matcher = None
        if constraint.kind != "anything":
            grammars = [{"name": "reply", "lark_grammar": _as_lark(constraint) + _NO_FORCING}]
            grammars += (
                {"name": f"part_{i}", "lark_grammar": _as_lark(part)} for i, part in enumerate(constraint.parts)
            )
            self._matcher = LLMatcher(vocabulary, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS)
            _check(self._matcher)
            if warnings := self._matcher.get_grammar_warnings():  # Each is of something that would not be enforced.
                raise ValueError(warnings[0])

    def mask_after(self, tokens: list[int]) -> bytes:
        """A complete output's mask has the end-of-sequence tokens."""
        if matcher := self._matcher:
            for token in tokens:  # Singly, since that call holds the GIL.
                matcher.consume_token(token)
            mask = matcher.compute_bitmask()
            _check(matcher)
        else:
            mask = b"\xff" * ceil_div(self._vocab_size, 8)
        return self._budget.narrow(tokens, mask) if self._budget else mask


def _check(matcher: LLMatcher) -> None:
    if error := matcher.get_error():
        raise ValueError("no text can match it" if error.startswith("NoExtension") else _CLUTTER.sub("", error))


def _as_lark(constraint: Constraint) -> str:
    kind, text = constraint.kind, constraint.text
    if kind == "json_schema":
        schema = enforceable(json.loads(text))
        whole = {"allOf": [schema]} if isinstance(schema, bool) else schema  # Only an object can carry options.
        return "start: %json " + json.dumps(whole | {"x-guidance": {"whitespace_pattern": _JSON_WHITESPACE}})
    if kind == "grammar":
        return text if _LARK_START.search(text) else to_lark(text)
    if kind == "choices":
        text = "|".join(map(escape_regex, json.loads(text)))
    if (len(text) - len(text.rstrip("\\"))) % 2:  # regex_to_lark would let it pass.
        raise ValueError("it ends in the middle of an escape")
    return f"start: /{regex_to_lark(text or '()', use_ascii='')}/"
