"""Settings as command-line flags."""

import argparse
from functools import partial
from typing import Any, get_args, get_origin

import msgspec

from oarlock.core.settings import Settings


def add_settings(parser: argparse.ArgumentParser) -> None:
    for field in msgspec.structs.fields(Settings):
        kind, *_, meta = get_args(field.type)
        flag = "--" + field.name.replace("_", "-")
        summary = meta.description + ("" if field.default is None else " (default: %(default)s)")
        if field.required:
            parser.add_argument(field.name, metavar=field.name.upper(), help=meta.description)
        elif kind is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, default=field.default, help=summary)
        elif get_origin(kind) is tuple:
            parser.add_argument(flag, action="append", type=partial(_convert, get_args(kind)[0]), help=meta.description)
        elif choices := [
            choice for part in (kind, *get_args(kind)) for choice in get_args(part) if isinstance(choice, str)
        ]:
            parser.add_argument(flag, choices=choices, default=field.default, help=summary)
        else:
            parser.add_argument(flag, type=partial(_convert, field.type), default=field.default, help=summary)


def read_settings(args: argparse.Namespace) -> Settings:
    given = {name: value for name in Settings.__struct_fields__ if (value := getattr(args, name)) is not None}
    return msgspec.convert(given, Settings)


def _convert(kind: Any, text: str) -> Any:
    try:
        # msgspec parses numbers as JSON, which has no ".9".
        return msgspec.convert(float(text) if get_args(kind)[0] is float else text, kind, strict=False)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid: {error}") from error
