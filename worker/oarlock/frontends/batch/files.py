"""The requests of a batch file, and the output file, which is also the record of what is done."""

import codecs
import fcntl
import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from oarlock.core.errors import OarlockError
from oarlock.frontends.http.body import json_line, parse_object
from oarlock.serving.errors import CallError

_ID_PREFIX = "batch_req_"


class Line(NamedTuple):
    number: int
    id: str  # From the model and what the line says, so that it outlasts edits elsewhere in the file.
    custom_id: str | int | None
    data: bytes
    problem: str  # Why it is no request.


class _Response(msgspec.Struct):
    status_code: int


class _Result(msgspec.Struct):
    id: str
    response: _Response


def read_lines(path: Path, model: str) -> list[Line]:
    lines: list[Line] = []
    first_use: dict[object, int] = {}
    repeats: Counter[bytes] = Counter()
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:  # Bad bytes spoil only their line.
            texts = [(number, text.strip()) for number, text in enumerate(file, 1) if text.strip()]
    except OSError as error:
        raise OarlockError(f"cannot read {path}: {error.strerror}") from error
    for number, text in texts:
        data = text.encode(errors="surrogateescape")
        custom_id, problem = _identify(data)
        if not problem and first_use.setdefault(custom_id, number) != number:
            problem = f"custom_id={custom_id!r} is also that of line {first_use[custom_id]}"
        digest = hashlib.blake2b(f"{model!a} {bool(problem)} ".encode() + data, digest_size=12).digest()
        lines.append(Line(number, f"{_ID_PREFIX}{digest.hex()}{repeats[digest]}", custom_id, data, problem))
        repeats[digest] += 1
    if all(line.problem for line in lines):
        cause = f"line {lines[0].number}: {lines[0].problem}" if lines else "it is empty"
        raise OarlockError(f"{path} has no request, where each line should be one; {cause}")
    return lines


def _identify(data: bytes) -> tuple[str | int | None, str]:
    try:
        custom_id = parse_object(data, "the line").get("custom_id")
    except CallError as error:
        return None, str(error)
    return (custom_id, "") if isinstance(custom_id, str | int) else (None, "custom_id is missing, or is not a string")


class Results:
    def __init__(self, path: Path, file: BinaryIO, statuses: dict[str, int]) -> None:
        self._path = path
        self._file = file
        self.statuses = statuses  # Of the lines that are done, by id.

    def add(self, line: Line, status: int, body: bytes, error: dict[str, Any] | None) -> None:
        response = {"status_code": status, "request_id": line.id, "body": msgspec.Raw(body)}
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        try:
            self._file.write(json_line(result) + b"\n")
            self._file.flush()
        except OSError as failure:
            raise OarlockError(f"cannot write {self._path}: {failure.strerror}") from failure
        self.statuses[line.id] = status


@contextmanager
def open_results(path: Path, lines: list[Line]) -> Iterator[Results]:
    """Keeps what an earlier run has finished."""
    statuses: dict[str, int] = {}
    with ExitStack() as files:
        try:
            file = files.enter_context(_locked(path))
            if path.is_file():  # And not a pipe.
                earlier = path.read_bytes()
                kept, statuses = _finished(path, earlier, {line.id for line in lines})
                if kept != earlier:
                    path, fresh = path.resolve(), path.resolve().with_name(f".{path.name}.{os.getpid()}")
                    file = files.enter_context(_locked(fresh))
                    shutil.copymode(path, fresh)
                    file.write(kept)
                    file.flush()
                    os.fsync(file.fileno())
                    fresh.replace(path)
        except OSError as error:
            raise OarlockError(f"cannot write {path}: {error.strerror}") from error
        yield Results(path, file, statuses)


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    file = path.open("ab")
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OarlockError(f"another run is writing {path}") from None
        yield file
    finally:
        with suppress(OSError):  # Whoever could not write has said so.
            file.close()


def _finished(path: Path, earlier: bytes, ids: set[str]) -> tuple[bytes, dict[str, int]]:
    """Leaves out a line that was cut short, the server's own failures, and errors of lines since corrected."""
    kept, statuses, opening = [], {}, f'{{"id":"{_ID_PREFIX}'.encode()
    for number, data in enumerate(earlier.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True), 1):
        try:
            result = msgspec.json.decode(data, type=_Result)
        except ValueError:
            if data.isspace() or opening.startswith(data[: len(opening)]):
                continue
            result = None
        if (
            not result
            or not result.id.startswith(_ID_PREFIX)
            or (result.response.status_code == 200 and result.id not in ids)
        ):
            raise OarlockError(
                f"line {number} of {path} answers no line of this input with this model; choose another OUT"
            )
        if result.id in ids and result.id not in statuses and result.response.status_code < 500:
            statuses[result.id] = result.response.status_code
            kept.append(data.rstrip() + b"\n")
    return b"".join(kept), statuses
