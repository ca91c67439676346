"""Checks the values of a checkpoint's JSON files, with errors that name the key."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from oarlock.core.errors import CheckpointError

Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]

T = TypeVar("T")


def parse(values: object, into: type[T], where: str) -> T:
    try:
        return msgspec.convert(values, into)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{where}: {str(error).replace('`$.', '`')}") from error


def unsupported(where: str, key: str, value: object, supported: Iterable[object]) -> CheckpointError:
    return CheckpointError(f"{where}: {key} {value!r} is not supported, only {', '.join(map(str, supported))}")


def compile_pattern(pattern: str, where: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise CheckpointError(f"{where}: {pattern!r} is not a regular expression: {error}") from error


def refuse_features(values: Mapping[str, Any], features: Mapping[str, str], where: str) -> None:
    """`features` says what each key turns on when it is set."""
    for key, feature in features.items():
        if values.get(key):
            raise CheckpointError(f"{where}: {feature} ({key}) is not supported")
