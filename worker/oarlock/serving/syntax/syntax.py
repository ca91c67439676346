"""A whole reply: perhaps reasoning, and then an answer, calls or both."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from oarlock.serving.syntax.calls import CallSyntax
from oarlock.serving.syntax.cursor import SPACE, Cursor, Reads
from oarlock.serving.syntax.lark import Lark
from oarlock.serving.syntax.markers import Markers
from oarlock.serving.syntax.reply import Reply


@dataclass(frozen=True)
class Reasoning:
    name: str
    open: str
    close: str
    bare_open: str = ""  # What is left of `open` when the model forgets its token.


class Opening(Enum):
    """Where a prompt leaves the model."""

    TURN = auto()  # It may think or not.
    REASONING = auto()
    ANSWER = auto()  # The prompt has closed the reasoning.
    CONTINUATION = auto()  # Within the answer.


class ReplySyntax:
    def __init__(
        self,
        reasoning: Reasoning | None,
        calls: CallSyntax | None,
        added_tokens: Mapping[str, int],
        special_ids: frozenset[int],
        other_markers: str = "",
    ) -> None:
        self.reasoning, self.calls = reasoning, calls
        self.reads_calls = bool(calls)
        strings = " ".join([other_markers, calls.strings if calls else "", *self._reasoning_markers])
        used = {text: i for text, i in added_tokens.items() if text in strings and _is_tag(text)}
        self.markers = Markers(used, special_ids)
        self.end_ids = frozenset(used[end] for end in (calls.ends if calls else ()) if end in used)
        # A token that has no text can mean nothing else. `<think>` in the middle of an answer is a mention of it.
        self.reopens = bool(reasoning and self.markers.split(reasoning.open)[0] in special_ids)

    def __str__(self) -> str:
        reasoning, calls = (part.name if part else "none" for part in (self.reasoning, self.calls))
        return f"the reasoning parser {reasoning} and the tool call parser {calls}"

    @property
    def _reasoning_markers(self) -> tuple[str, ...]:
        return (self.reasoning.open, self.reasoning.close) if self.reasoning else ()

    def opening(self, prompt_end: str) -> Opening:
        """`prompt_end` has symbols for marker tokens."""
        for marker, opening in zip(self._reasoning_markers, (Opening.REASONING, Opening.ANSWER), strict=False):
            if prompt_end.rstrip().endswith(self.markers.symbolic(marker)):
                return opening
        return Opening.TURN

    def read(self, cursor: Cursor, reply: Reply, opening: Opening, exact: bool) -> Reads[None]:
        """With `exact` the answer obeys a constraint, so its beginning is left as it is."""
        if self.reasoning and opening in (Opening.TURN, Opening.REASONING):
            reply.thinking = opening is Opening.REASONING
            space = yield from cursor.skip()
            opened = opening is Opening.REASONING or (yield from cursor.peek(*self._reasoning_markers))
            if opened or (not exact and (yield from cursor.take(self.reasoning.bare_open))):
                yield from self._read_reasoning(cursor, reply, self.reasoning)
            else:
                cursor.unread(space)
        elif opening is Opening.ANSWER and not exact:
            yield from cursor.skip("\n")

        calls = self.calls if reply.tools else None
        if calls and calls.first_triggers and opening is not Opening.CONTINUATION:
            reply.say((yield from cursor.skip(SPACE)))
            if (yield from cursor.peek(*calls.first_triggers)):
                yield from calls.read(cursor, reply)
        reopen = self._reasoning_markers[: self.reopens]
        markers = (*reopen, *(calls.triggers if calls else ()))
        while found := (yield from cursor.until(markers, reply.say)):
            if self.reasoning and found in reopen:
                yield from self._read_reasoning(cursor, reply, self.reasoning)
            elif calls:
                yield from calls.read(cursor, reply)

    def _read_reasoning(self, cursor: Cursor, reply: Reply, reasoning: Reasoning) -> Reads[None]:
        """Models draft calls as they think, and also go from thought to a call unannounced. Only the end tells."""
        yield from cursor.take(reasoning.open)
        reply.thinking = True
        triggers = self.calls.triggers if self.calls and reply.tools else ()
        yield from cursor.until((reasoning.close, *triggers), reply.reason)
        held: list[str] = []
        if (yield from cursor.through((reasoning.close,), held.append)) or cursor.cut:
            reply.reason("".join(held))
        else:
            cursor.unread("".join(held))
        reply.thinking = False
        yield from cursor.skip("\n")

    def reasoning_rule(self, lark: Lark, opening: Opening) -> str:
        if not self.reasoning or opening not in (Opening.TURN, Opening.REASONING):
            return ""
        rest = rf"{lark.text_then(self.reasoning.close)} /\n{{1,2}}/?"
        return rest if opening is Opening.REASONING else rf"(/\n/? {lark.marker(self.reasoning.open)} {rest})?"

    def answer_rule(self, lark: Lark, opening: Opening, text: str) -> str:
        """`text` is the expression that the answer must match."""
        return text


def _is_tag(text: str) -> bool:
    """Some tokenizers add words and runs of spaces as tokens."""
    return len(text) > 2 and not text.isalnum() and not text.isspace()
