"""From a request's bytes to a typed body, in which every field is honoured, harmless or refused by name."""

import asyncio
from typing import Any, ClassVar, Self, TypeVar

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from oarlock.api.limits import MAX_JSON_COMMAS, MAX_JSON_CONTAINERS, MAX_MESSAGE_BYTES
from oarlock.frontends.http.errors import HttpError
from oarlock.serving.errors import InvalidArgument

BODY_SECONDS = 20.0  # And one more for each _BYTES_A_SECOND that have come.
_BYTES_A_SECOND = 1 << 16

_Typed = TypeVar("_Typed")


async def receive(request: web.BaseRequest) -> bytearray:
    """Call `check_size` on its stated length first."""
    if request.headers.get("expect", "").lower() == "100-continue" and request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    data, deadline = bytearray(), asyncio.get_running_loop().time() + BODY_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            while piece := await request.content.readany():
                data += piece
                check_size(len(data))
                timeout.reschedule(deadline + len(data) / _BYTES_A_SECOND)
    except TimeoutError:
        raise HttpError(408, "the body did not arrive in time") from None
    except (HttpProcessingError, web.RequestPayloadError):
        raise InvalidArgument("the body is not valid HTTP") from None
    return data


def check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise HttpError(413, f"the body is larger than {MAX_MESSAGE_BYTES} bytes")


def parse_object(data: bytes | bytearray, what: str = "the body") -> dict[str, Any]:
    """The parser holds the GIL for as long as it finds values, so their marks are counted first."""
    if len(data) > MAX_JSON_CONTAINERS:
        check_size(len(data))
        for marks, limit in ((b",", MAX_JSON_COMMAS), (b"{[:", MAX_JSON_CONTAINERS)):
            if sum(map(data.count, marks)) > limit:
                raise HttpError(413, f"{what} has too many entries: over {limit} of the marks '{marks.decode()}'")
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{what} is not a JSON object in UTF-8: {error}") from None


def json_line(value: object) -> bytes:
    line = msgspec.json.encode(value)
    if not line.isascii():  # JSON allows these in a string, and some readers split lines at them.
        for character in "\x85\u2028\u2029":
            line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line


def typed(field: str, value: object, kind: type[_Typed]) -> _Typed:
    try:
        return msgspec.convert(value, kind, strict=False)  # An object's keys are text, and some clients write 16.0.
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        where = (field + path.rstrip("`")).lstrip(".")
        raise InvalidArgument(f"{where}: {problem}" if where else problem) from None


class Body(msgspec.Struct, kw_only=True):
    """Its fields are the ones that are honoured. A null is as good as an absent field."""

    harmless: ClassVar[frozenset[str]] = frozenset()  # These cannot change the reply.
    neutral: ClassVar[dict[str, Any]] = {}  # Nor can these, at this value.
    advice: ClassVar[dict[str, str]] = {}  # For some of those that are refused.

    @classmethod
    def read(cls, fields: dict[str, Any], path: str = "") -> Self:
        given = {}
        for name, value in fields.items():
            if value is None or name in cls.harmless or value == cls.neutral.get(name):
                continue
            if name not in cls.__struct_fields__:
                field = f"{path}.{name}".lstrip(".")
                raise InvalidArgument("; ".join(filter(None, [f"{field} is not supported", cls.advice.get(name)])))
            given[name] = value
        return typed(path, given, cls)
