"""Parses a request only once its fields have been counted. 31 MiB can spell 16 million, and parsing holds the loop."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError, Message

from oarlock.api.limits import MAX_FIELDS, MAX_PACKED_BYTES
from oarlock.serving.errors import InvalidArgument

_FIELDS_A_PAUSE = 1024
_VARINT, _DELIMITED = 0, 2  # Wire types, as are the next's keys.
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


async def parse_request(body: bytes, kind: type[Message]) -> Message:
    try:
        if len(body) > 2 * MAX_FIELDS:  # A field takes at least two bytes.
            counts: Counter[str] = Counter()
            for total, name in enumerate(_fields(body, kind.DESCRIPTOR), 1):
                counts[name] += 1
                if total > MAX_FIELDS:
                    culprit = max(counts, key=counts.__getitem__)
                    raise InvalidArgument(f"{culprit} has too many entries; a request may have {MAX_FIELDS} in all")
                if not total % _FIELDS_A_PAUSE:
                    await asyncio.sleep(0)
        return kind.FromString(body)
    except DecodeError as error:
        raise InvalidArgument(f"the request is not a valid {kind.DESCRIPTOR.full_name}") from error


def _fields(body: bytes, descriptor: Any) -> Iterator[str]:
    """For each field at any depth, the name of the outermost list that holds it, or else its own."""
    position, packed_bytes, enclosing = 0, 0, [(descriptor, len(body), "")]
    while enclosing:
        descriptor, end, outer_list = enclosing[-1]
        if position >= end:
            enclosing.pop()
            continue
        tag, position = _varint(body, position)
        field, wire_type = descriptor.fields_by_number.get(tag >> 3) if tag < 1 << 32 else None, tag & 7
        yield outer_list or (field.name if field else "an unknown field")
        if wire_type == _DELIMITED:
            length, position = _varint(body, position)
            if field and field.message_type:
                enclosing.append((field.message_type, position + length, outer_list or field.name * field.is_repeated))
                continue
            if field and field.is_repeated and field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
                packed_bytes += length
                if packed_bytes > MAX_PACKED_BYTES:
                    raise InvalidArgument(
                        f"{field.name} is too long; lists of numbers may take {MAX_PACKED_BYTES} bytes"
                    )
            position += length
        elif wire_type == _VARINT:
            _, position = _varint(body, position)
        elif wire_type in _FIXED_BYTES:
            position += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError


def _varint(body: bytes, position: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    value = 0
    for index, byte in enumerate(body[position : position + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError
