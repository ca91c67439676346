"""The log's two formats. A record may carry a dict as `fields`, whose values are written as JSON and so stay inert."""

import json
import logging
import os
import queue
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime

_WAITING_RECORDS = 10_000
_FLUSH_SECONDS = 2.0


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        return " ".join([record.message, *(f"{name}={json.dumps(value)}" for name, value in fields.items())])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry | getattr(record, "fields", {}))


FORMATTERS = {"text": _Text(), "json": _Json()}


class _Background(logging.Handler):
    """Writes on a thread, so that a reader of stderr that stalls holds up no stream. It costs records instead."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._dropped = 0
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._waiting.qsize() >= _WAITING_RECORDS:
            self._dropped += 1
            return
        if self._dropped:
            message = f"{self._dropped} records were dropped, since the log was not read in time"
            self._waiting.put(self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)))
            self._dropped = 0
        try:
            self._waiting.put(self.format(record))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        self._waiting.put(written := threading.Event())
        written.wait(_FLUSH_SECONDS)

    def _write(self) -> None:
        while True:
            if isinstance(line := self._waiting.get(), threading.Event):
                line.set()
                continue
            with suppress(OSError):  # Not through sys.stderr, whose lock would hold up the exit.
                os.write(sys.stderr.fileno(), f"{line}\n".encode(errors="backslashreplace"))


def flush_log() -> None:
    for handler in logging.getLogger().handlers:
        handler.flush()


def start_logging(log_format: str) -> None:
    flush_log()
    handler = _Background()
    handler.setFormatter(FORMATTERS[log_format])
    # gRPC logs this, with a traceback, whenever a caller leaves just as its reply is sent.
    handler.addFilter(lambda record: not str(record.msg).startswith("ExecuteBatchError raised in core"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("oarlock").setLevel(logging.INFO)
