"""The log's two formats. A record may carry a dict as `fields`, whose values are written as JSON and so stay inert."""

import json
import logging
from datetime import UTC, datetime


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


def start_logging(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATTERS[log_format])
    # gRPC logs this, with a traceback, whenever a caller leaves just as its reply is sent.
    handler.addFilter(lambda record: not str(record.msg).startswith("ExecuteBatchError raised in core"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("oarlock").setLevel(logging.INFO)
