"""Reads a call's constraint. What its text says is checked where it is compiled, beside the replica."""

import json
from typing import get_args

from oarlock.api import generation_pb2 as pb
from oarlock.api.limits import MAX_CONSTRAINT_CHARACTERS
from oarlock.core.requests import Constraint, ConstraintKind
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.model import ServedModel
from oarlock.serving.requests.checks import check_characters

ANY_OBJECT = '{"type": "object"}'
_KINDS = get_args(ConstraintKind)


def given_kinds(message: pb.GenerateRequest) -> list[ConstraintKind]:
    return [kind for kind in _KINDS if message.HasField(kind)]


def read_constraint(message: pb.GenerateRequest, model: ServedModel) -> Constraint | None:
    if not (given := given_kinds(message)):
        return None
    if len(given) > 1:
        raise InvalidArgument(f"give at most one of {', '.join(_KINDS)}; the request has {' and '.join(given)}")
    [kind] = given
    if not model.encoder:
        raise InvalidArgument(f"{kind} needs a tokenizer, and this model has none")
    if not model.drawable_eos_ids:
        raise InvalidArgument(f"{kind} needs an end-of-sequence token, and this model has none")
    if message.ignore_eos:
        raise InvalidArgument(f"ignore_eos cannot be used with {kind}, whose output ends with such a token")
    if kind == "choices" and not message.choices.texts:
        raise InvalidArgument("choices is empty")
    text = json.dumps(message.choices.texts[:], ensure_ascii=False) if kind == "choices" else getattr(message, kind)
    check_characters(kind, len(text), MAX_CONSTRAINT_CHARACTERS)
    return Constraint(kind, text)
