"""Finds a family by its model_type. Any file in this package may define one."""

import pkgutil
from collections.abc import Iterator
from functools import cache
from importlib import import_module

from oarlock.models import families
from oarlock.models.families.family import Family


@cache
def families_by_model_type() -> dict[str, type[Family]]:
    found: dict[str, type[Family]] = {}
    for family in _defined_families():
        for model_type in (*vars(family).get("model_types", ()), *vars(family).get("wrapper_types", ())):
            if found.setdefault(model_type, family) is not family:
                raise ValueError(f"both {found[model_type].__name__} and {family.__name__} claim {model_type!r}")
    return dict(sorted(found.items()))


def _defined_families() -> Iterator[type[Family]]:
    for file in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
        for value in vars(import_module(file.name)).values():
            if isinstance(value, type) and issubclass(value, Family):
                yield value
