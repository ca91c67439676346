"""Settings as command-line flags, as environment variables and as the manual's table."""

import argparse
import os
from functools import partial
from typing import Any, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo, fields

from oarlock.core.errors import StartupError
from oarlock.core.settings import Settings

_EPILOG = "Each setting is also an environment variable, such as OARLOCK_MAX_STREAMS. A flag overrides it."


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    for field in fields(Settings):
        kind, *_, meta = get_args(field.type)
        flag = _flag(field)
        summary = meta.description + ("" if field.default in (None, ()) else f" (default: {field.default})")
        if field.required:
            count = "?" if os.environ.get(_variable(field)) else None
            parser.add_argument(field.name, metavar=flag, nargs=count, help=meta.description)
        elif kind is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=summary)
        elif get_origin(kind) is tuple:
            parser.add_argument(flag, action="append", type=partial(_convert, get_args(kind)[0]), help=summary)
        elif choices := _choices(kind):
            parser.add_argument(flag, choices=choices, help=summary)
        else:
            parser.add_argument(flag, type=partial(_convert, field.type), help=summary)


def read_settings(args: argparse.Namespace) -> Settings:
    given = {}
    for field in fields(Settings):
        if (value := getattr(args, field.name)) is not None:
            given[field.name] = value
        elif text := os.environ.get(_variable(field), "").strip():
            given[field.name] = _read_variable(field, text)
    return msgspec.convert(given, Settings)


def settings_table() -> str:
    rows = ["| Flag | Variable | Default | Meaning |", "|---|---|---|---|"]
    for field in fields(Settings):
        kind, *_, meta = get_args(field.type)
        default = "" if field.required or field.default in (None, ()) else str(field.default).lower()
        choices = ", ".join(f"`{choice}`" for choice in _choices(kind))
        meaning = meta.description + (f". One of {choices}" if choices else "")
        rows.append(f"| `{_flag(field)}` | `{_variable(field)}` | {default} | {meaning} |")
    return "\n".join(rows)


def _flag(field: FieldInfo) -> str:
    return field.name.upper() if field.required else "--" + field.name.replace("_", "-")


def _variable(field: FieldInfo) -> str:
    return f"OARLOCK_{field.name.upper()}"


def _choices(kind: Any) -> list[str]:
    return [choice for part in (kind, *get_args(kind)) for choice in get_args(part) if isinstance(choice, str)]


def _read_variable(field: FieldInfo, text: str) -> Any:
    kind = get_args(field.type)[0]
    try:
        if get_origin(kind) is tuple:
            return [_convert(get_args(kind)[0], item.strip()) for item in text.split(",")]
        return _convert(field.type, text)
    except argparse.ArgumentTypeError as error:
        raise StartupError(f"{_variable(field)}: {error}") from error


def _convert(kind: Any, text: str) -> Any:
    try:
        # msgspec parses numbers as JSON, which has no ".9".
        return msgspec.convert(float(text) if float in get_args(kind) else text, kind, strict=False)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid: {error}") from error


if __name__ == "__main__":
    print(settings_table())
