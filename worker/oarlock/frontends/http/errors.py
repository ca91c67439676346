"""A failed call as a status, and as the body that each vendor's clients read."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from oarlock.serving.errors import CallError, ContextExceeded, ErrorKind, InvalidArgument

log = logging.getLogger(__name__)

_MAX_MESSAGE_CHARACTERS = 2000  # A message may quote the request.


class _Names(NamedTuple):
    status: int
    openai_type: str
    anthropic_type: str
    code: str | None = None


_INVALID = "invalid_request_error"
_NAMES = {
    ErrorKind.INVALID_ARGUMENT: _Names(400, _INVALID, _INVALID),
    ErrorKind.FAILED_PRECONDITION: _Names(400, _INVALID, _INVALID),
    ErrorKind.UNAUTHENTICATED: _Names(401, "authentication_error", "authentication_error", "invalid_api_key"),
    ErrorKind.PERMISSION_DENIED: _Names(403, "permission_error", "permission_error"),
    ErrorKind.NOT_FOUND: _Names(404, _INVALID, "not_found_error", "model_not_found"),
    ErrorKind.RESOURCE_EXHAUSTED: _Names(429, "rate_limit_error", "rate_limit_error", "rate_limit_exceeded"),
    ErrorKind.CANCELLED: _Names(499, "server_error", "api_error"),
    ErrorKind.INTERNAL: _Names(500, "server_error", "api_error"),
    ErrorKind.UNAVAILABLE: _Names(503, "server_error", "overloaded_error"),
}


class HttpError(CallError):
    """A refusal for which HTTP has a status of its own."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(ErrorKind.RESOURCE_EXHAUSTED if status == 413 else ErrorKind.INVALID_ARGUMENT, message)
        self.status = status


@contextmanager
def explained() -> Iterator[None]:
    """Gives every failure a kind, for the metrics and the caller."""
    try:
        yield
    except CallError:
        raise
    except ConnectionError:
        raise CallError(ErrorKind.CANCELLED, "the caller has left") from None
    except RecursionError:
        raise InvalidArgument("the body is nested too deeply") from None
    except Exception as error:
        log.exception("Could not answer a request")
        raise CallError(ErrorKind.INTERNAL, "the server could not answer; see its log") from error


def http_status(error: CallError) -> int:
    return _names(error).status


def openai_error(error: CallError) -> dict[str, Any]:
    names, message = _names(error), str(error)[:_MAX_MESSAGE_CHARACTERS]
    if isinstance(error, ContextExceeded):  # Clients know this error by its words.
        message = f"This model's maximum context length is {error.limit} tokens. However, {message}"
    return {"error": {"message": message, "type": names.openai_type, "param": None, "code": names.code}}


def anthropic_error(error: CallError) -> dict[str, Any]:
    message = str(error)[:_MAX_MESSAGE_CHARACTERS]
    if isinstance(error, ContextExceeded):
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": _names(error).anthropic_type, "message": message}}


def _names(error: CallError) -> _Names:
    if isinstance(error, ContextExceeded):  # Not 429 even where the KV pool is the limit: a retry cannot help.
        return _Names(400, _INVALID, _INVALID, "context_length_exceeded")
    if isinstance(error, HttpError):
        anthropic_type = {404: "not_found_error", 413: "request_too_large"}.get(error.status, _INVALID)
        return _Names(error.status, _INVALID, anthropic_type)
    return _NAMES[error.kind]
