"""One constraint for a whole reply: its reasoning, and then the answer or the calls that the request demands."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from oarlock.api import limits
from oarlock.core.requests import Constraint, ThinkingBudget
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.model import ServedModel
from oarlock.serving.requests.checks import check_characters
from oarlock.serving.syntax.harmony import HarmonySyntax
from oarlock.serving.syntax.lark import ANY_TEXT, Lark
from oarlock.serving.syntax.structural_tag import structural_tag_rule
from oarlock.serving.syntax.syntax import Opening, ReplySyntax
from oarlock.serving.types import CONSTRAINT_FIELDS, GenerateRequest

Functions = Mapping[str, Mapping[str, Any]]  # Each tool's `function`, by name.

_ANY_ARGUMENTS = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def reply_constraint(
    request: GenerateRequest, model: ServedModel, syntax: ReplySyntax, opening: Opening, functions: Functions
) -> Constraint | None:
    """What a schema or grammar says is checked where it is compiled, beside the replica."""
    if len(given := request.constraint_fields) > 1:
        raise InvalidArgument(
            f"give at most one of {', '.join(CONSTRAINT_FIELDS)}; the request has {' and '.join(given)}"
        )
    strict = syntax.calls and any(function.get("strict") for function in functions.values())
    binds_tools = functions and (request.tool_choice != "auto" or request.tool_names or strict)
    if not (given or binds_tools):
        return None
    field = given[0] if given and request.tool_choice != "required" else "tools"
    if not model.drawable_eos_ids:
        raise InvalidArgument(f"{field} needs an end-of-sequence token, and this model has none")
    if request.ignore_eos:
        raise InvalidArgument(f"ignore_eos cannot be used with {field}, whose output ends with such a token")
    try:
        return _constraint(request, model, syntax, opening, functions, field)
    except RecursionError:
        raise InvalidArgument(f"{field}: it is nested too deeply") from None
    except ValueError as error:
        raise InvalidArgument(f"{field}: {error}") from error
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise InvalidArgument(f"{field}: a keyword of the schema has a value of the wrong type ({error})") from error


def with_budget(
    constraint: Constraint | None, tokens: int | None, syntax: ReplySyntax, opening: Opening
) -> Constraint | None:
    if tokens is None or not syntax.reasoning or opening not in (Opening.TURN, Opening.REASONING):
        return constraint
    opener, closer = (syntax.markers.split(marker) for marker in (syntax.reasoning.open, syntax.reasoning.close))
    budget = ThinkingBudget(tokens, opener, closer, opening is Opening.REASONING, syntax.reopens)
    return replace(constraint or Constraint("anything", "", field="thinking_token_budget"), budget=budget)


def _constraint(
    request: GenerateRequest,
    model: ServedModel,
    syntax: ReplySyntax,
    opening: Opening,
    functions: Functions,
    field: str,
) -> Constraint:
    assert model.chat
    lark, calls = Lark(syntax.markers), syntax.calls
    reasoning = syntax.reasoning_rule(lark, opening)
    if (tag := request.structural_tag) is not None and field != "tools":
        check_characters(field, len(tag), limits.MAX_CONSTRAINT_CHARACTERS)
        lark.markers = model.chat.control_markers
        reasoning = "" if isinstance(syntax, HarmonySyntax) else reasoning  # There, the tag describes the channels.
        return lark.constraint(f"{reasoning} {structural_tag_rule(lark, tag)}", field)

    answer = _answer_constraint(request, field) if field != "tools" else None
    tools = {} if request.tool_choice == "none" else _callable_tools(request, functions)
    if answer and not (reasoning or tools) and syntax.answer_rule(lark, opening, "?") == "?":
        return answer
    parallel = request.parallel_tool_calls
    if tools and not calls:
        raise ValueError("calls cannot be constrained in this model's syntax; see --tool-call-parser")
    options = [calls.rule(lark, tools, parallel)] if calls and tools else []
    if answer:
        options.append(syntax.answer_rule(lark, opening, lark.part(answer)))
    elif request.tool_choice != "required":
        options = [calls.rule(lark, tools, parallel, after_text=True)] if calls and tools else []
        options.append(syntax.answer_rule(lark, opening, calls.free_text(lark) if calls else ANY_TEXT))
    ends = " | ".join(f"<[{token}]>" for token in sorted(syntax.end_ids - model.eos_ids))
    return lark.constraint(f"{reasoning} {lark.either(options)} {ends and f'({ends})?'}", field)


def _answer_constraint(request: GenerateRequest, field: Any) -> Constraint:
    if field == "choices" and not request.choices:
        raise InvalidArgument("choices is empty")
    text = (
        json.dumps(list(request.choices or ()), ensure_ascii=False) if field == "choices" else getattr(request, field)
    )
    check_characters(field, len(text), limits.MAX_CONSTRAINT_CHARACTERS)
    return Constraint(field, text)


def _callable_tools(request: GenerateRequest, functions: Functions) -> dict[str, Any]:
    """The schema to enforce for each."""
    tools: dict[str, Any] = {}
    for name in request.tool_names or functions:
        schema = functions[name].get("parameters")
        if request.tool_choice == "required" or functions[name].get("strict"):
            takes_none = not schema or schema == {"type": "object", "properties": {}}
            tools[name] = _NO_ARGUMENTS if takes_none else _ANY_ARGUMENTS | (schema or {})
        else:
            tools[name] = _ANY_ARGUMENTS
    check_characters("tools", len(msgspec.json.encode(tools)), limits.MAX_GRAMMAR_CHARACTERS)
    return tools
