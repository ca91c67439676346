"""gpt-oss, whose reply is a run of messages. Each one's header says whether it is reasoning, the answer or a call."""

import re
from dataclasses import dataclass
from typing import Any

from oarlock.serving.syntax.calls import CallSyntax
from oarlock.serving.syntax.cursor import Cursor, Reads, discard
from oarlock.serving.syntax.json_calls import read_arguments
from oarlock.serving.syntax.lark import ANY_TEXT, Lark, literal
from oarlock.serving.syntax.reply import Reply, Tools
from oarlock.serving.syntax.syntax import Opening, Reasoning, ReplySyntax

_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
_BODY_ENDS = (_END, _START, _CHANNEL, "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]+)")
_HEADER_WORDS = re.compile(r"(<\|\w+\|>|assistant|analysis|commentary|final|json|\s)*")

ANALYSIS = Reasoning("openai_gptoss", f"{_CHANNEL}analysis{_MESSAGE}", f"{_END}{_START}assistant")


@dataclass(frozen=True, kw_only=True)
class HarmonyCalls(CallSyntax):
    def read_call(self, cursor: Cursor, reply: Reply) -> Reads[bool]:
        """From after its header."""
        yield from read_arguments(cursor, reply, reply.add_arguments, _BODY_ENDS)
        yield from cursor.until(_BODY_ENDS, discard)
        return True

    def call_rule(self, lark: Lark, name: str, schema: Any) -> str:
        channel, recipient = lark.marker(f"{_CHANNEL}commentary"), literal(f" to=functions.{name}")
        return f"({channel} {recipient} | {recipient} {channel}) {_body_open(lark)} {lark.json(schema)}"

    def rule(self, lark: Lark, tools: Tools, parallel: bool, after_text: bool = False) -> str:
        """A call ends the turn."""
        return lark.either(self.call_rule(lark, name, schema) for name, schema in tools.items())

    def free_text(self, lark: Lark, but: str = "") -> str:
        return ANY_TEXT


class HarmonySyntax(ReplySyntax):
    MARKERS = " ".join((*_BODY_ENDS, _CONSTRAIN, _MESSAGE))

    def opening(self, prompt_end: str) -> Opening:
        begins = prompt_end.endswith(self.markers.symbolic(f"{_START}assistant"))
        return Opening.TURN if begins else Opening.CONTINUATION

    def read(self, cursor: Cursor, reply: Reply, opening: Opening, exact: bool) -> Reads[None]:
        """The model garbles a header now and then, so only a recipient and the word "analysis" count in one."""
        if opening is not Opening.TURN:
            yield from cursor.until(_BODY_ENDS, reply.reason if opening is Opening.REASONING else reply.say)
        before_text = ""
        while True:
            pieces: list[str] = []
            found = yield from cursor.through((_MESSAGE,), pieces.append)
            header = reply.spell("".join(pieces))
            if not found:
                if not cursor.cut:  # It has written its answer with no header, or with half of one.
                    reply.say(header[len(_HEADER_WORDS.match(header)[0]) :])  # type: ignore[index]
                return
            header = header.rpartition(_START)[2]
            recipient = _RECIPIENT.search(header)
            if self.calls and reply.tools and recipient and (recipient[1] or recipient[2] in reply.tools):
                reply.begin_call(recipient[2])
                yield from self.calls.read_call(cursor, reply)
            elif "analysis" in header or (recipient and recipient[2] != "assistant"):
                reply.thinking = True
                yield from cursor.until(_BODY_ENDS, reply.reason)
                reply.thinking = False
                reply.reason("\n")
            else:
                reply.say(before_text)
                yield from cursor.until(_BODY_ENDS, reply.say)
                before_text = "\n"

    def reasoning_rule(self, lark: Lark, opening: Opening) -> str:
        if opening is Opening.CONTINUATION:
            return ""
        rest = lark.text_then(ANALYSIS.close)
        return rest if opening is Opening.REASONING else f"({lark.marker(ANALYSIS.open)} {rest})?"

    def answer_rule(self, lark: Lark, opening: Opening, text: str) -> str:
        if opening is Opening.CONTINUATION:
            return text
        return f"{lark.marker(f'{_CHANNEL}final')} {_body_open(lark)} {text}"


def _body_open(lark: Lark) -> str:
    return f'(" "? {lark.marker(_CONSTRAIN)} "json" | " json")? {lark.marker(_MESSAGE)}'
