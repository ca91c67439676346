"""Why a call failed. Each front end maps the kind to a status of its own."""

from enum import Enum, auto


class ErrorKind(Enum):
    """Its names are the statuses in the metrics and the log."""

    INVALID_ARGUMENT = auto()
    UNAUTHENTICATED = auto()
    PERMISSION_DENIED = auto()
    NOT_FOUND = auto()
    FAILED_PRECONDITION = auto()  # The server was not started for it.
    RESOURCE_EXHAUSTED = auto()
    CANCELLED = auto()
    UNAVAILABLE = auto()
    INTERNAL = auto()


class CallError(Exception):
    """Ends one call. The message is for its caller."""

    def __init__(self, kind: ErrorKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class InvalidArgument(CallError):
    """The message names the field."""

    def __init__(self, message: str) -> None:
        super().__init__(ErrorKind.INVALID_ARGUMENT, message)


class ContextExceeded(CallError):
    """The prompt, with max_tokens, is longer than `limit` tokens."""

    def __init__(self, message: str, limit: int, kind: ErrorKind = ErrorKind.INVALID_ARGUMENT) -> None:
        super().__init__(kind, message)
        self.limit = limit


def drop_tracebacks(error: BaseException | None) -> None:
    """gRPC and futures keep an exception in a cycle, whose frames keep the request until a full collection."""
    while error:
        error.__traceback__ = None
        error = error.__context__
