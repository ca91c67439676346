"""Settings that a checkpoint gives to the modules whose names match a regular expression."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from oarlock.models.fields import compile_pattern, parse
from oarlock.models.names import spellings

T = TypeVar("T")


class DynamicConfig(Generic[T]):
    """GPTQModel's `dynamic`: the first pattern that matches the start of a module's name overrides its settings."""

    def __init__(self, values: dict[str, Any], where: str, check: Callable[[dict[str, Any], str], T]) -> None:
        self._default = check(values, where)
        dynamic = parse(values.get("dynamic") or {}, dict[str, dict[str, Any]], f"{where}: dynamic")
        self._overrides = [
            (compile_pattern(key.removeprefix("+:"), where), check(values | changes, f"{where}: dynamic {key!r}"))
            for key, changes in dynamic.items()
            if not key.startswith("-:")  # Such modules are dense, as their tensors show.
        ]

    def __getitem__(self, module: str) -> T:
        matching = (config for pattern, config in self._overrides if any(map(pattern.match, spellings(module))))
        return next(matching, self._default)
