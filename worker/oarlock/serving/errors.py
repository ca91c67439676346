from grpc import StatusCode


class CallError(Exception):
    """Ends one call with a gRPC status."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class InvalidArgument(CallError):
    """The message names the field."""

    def __init__(self, message: str) -> None:
        super().__init__(StatusCode.INVALID_ARGUMENT, message)
