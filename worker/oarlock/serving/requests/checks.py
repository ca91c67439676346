"""Checks of single fields. Each raises InvalidArgument, with the field's name."""

from collections.abc import Collection, Sized
from typing import TypeVar

from oarlock.api import limits
from oarlock.core.requests import Sampling
from oarlock.serving.errors import InvalidArgument

_Number = TypeVar("_Number", bound=float)


def check_range(field: str, value: _Number, low: float, high: float) -> _Number:
    if not low <= value <= high:  # NaN fails too.
        raise InvalidArgument(f"{field}={value} must be from {low} to {high}")
    return value


def check_count(field: str, values: Sized, limit: int) -> None:
    if len(values) > limit:
        raise InvalidArgument(f"{field} has {len(values)} entries; the limit is {limit}")


def check_characters(field: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidArgument(f"{field} has {count} characters; the limit is {limit}")


def check_id(field: str, text: str) -> None:
    check_characters(field, len(text), limits.MAX_ID_CHARACTERS)


def check_token_ids(field: str, token_ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise InvalidArgument(f"{field} has the token id {extreme}; ids run from 0 to {vocab_size - 1}")


def check_stops(field: str, stops: Collection[str]) -> None:
    check_count(field, stops, limits.MAX_STOPS)
    if not all(0 < len(stop) <= limits.MAX_STOP_CHARACTERS for stop in stops):
        raise InvalidArgument(f"each string in {field} must have from 1 to {limits.MAX_STOP_CHARACTERS} characters")


def check_sampling(sampling: Sampling) -> Sampling:
    for field, bounds in limits.SAMPLING_RANGES.items():
        check_range(field, getattr(sampling, field), *bounds)
    for token_id, bias in sampling.logit_bias.items():
        check_range(f"logit_bias[{token_id}]", bias, *limits.BIAS_RANGE)
    return sampling
