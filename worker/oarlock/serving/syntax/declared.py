"""Replies in a syntax that only the checkpoint's response template describes. transformers parses those."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from oarlock.serving.syntax.cursor import Cursor, Reads
from oarlock.serving.syntax.lark import Lark
from oarlock.serving.syntax.reply import Reply
from oarlock.serving.syntax.syntax import Opening, Reasoning, ReplySyntax

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class DeclaredSyntax(ReplySyntax):
    """A call is sent whole once it closes, and none can be forced."""

    def __init__(
        self,
        template: dict[str, Any],
        reasoning: Reasoning | None,
        added_tokens: Mapping[str, int],
        special_ids: frozenset[int],
    ) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        super().__init__(reasoning, None, added_tokens, special_ids, template_text(template["fields"]))
        self._template = load_response_template(template)
        self._answer_open = template["fields"].get("content", {}).get("open")
        self.reads_calls = "tool_calls" in template["fields"]

    def __str__(self) -> str:
        return "the checkpoint's response template"

    def read(self, cursor: Cursor, reply: Reply, opening: Opening, exact: bool) -> Reads[None]:
        from transformers.utils.chat_parsing import ResponseParser

        prefix = self.reasoning.open if self.reasoning and opening is Opening.REASONING else ""
        tools: list[Any] = [{"name": name, "parameters": schema} for name, schema in reply.tools.items()]
        parser = ResponseParser(self._template, prefix, tools=tools)
        unclosed: list[str] = []  # The text of a call.

        def route(events: Iterable[dict[str, Any]]) -> None:
            for event in events:
                kind, field = event["type"], event["field"]
                reply.thinking = field in REASONING_FIELDS and kind != "region_close"
                if kind == "region_chunk":
                    write = reply.reason if reply.thinking else unclosed.append if field == "tool_calls" else reply.say
                    write(event["text"])
                elif kind == "region_close" and field == "tool_calls":
                    for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                        function = call.get("function", call)
                        name, arguments = str(function["name"]), function.get("arguments", {})
                        reply.begin_call(name)
                        as_is = isinstance(arguments, str)
                        reply.add_arguments(arguments if as_is else json.dumps(arguments, ensure_ascii=False))
                    unclosed.clear()

        try:
            yield from cursor.until((), lambda text: route(parser.feed(reply.spell(text))))
            if not (cursor.cut and unclosed):
                route(parser.finalize()[1])
        except Exception:  # The model has broken the syntax, and the library raises nothing narrower.
            reply.say("".join(unclosed))
            yield from cursor.until((), reply.say)

    def answer_rule(self, lark: Lark, opening: Opening, text: str) -> str:
        opens = isinstance(self._answer_open, str) and opening is not Opening.CONTINUATION
        return f"{lark.marker(self._answer_open)} {text}" if opens else text


def template_text(part: Any) -> str:
    """Part of a response template as text in which to look for markers, whether they are literal or in patterns."""
    return json.dumps(part, ensure_ascii=False).replace("\\", "")
