"""How a method of any gRPC service begins, and how it fails."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from grpc import StatusCode

from oarlock.frontends.auth import grpc_credentials
from oarlock.serving.access import Caller
from oarlock.serving.errors import CallError
from oarlock.serving.requests.admission import CallContext
from oarlock.serving.service import Service

_MAX_STATUS_CHARACTERS = 500  # A longer status may not fit a client's metadata limit.


@asynccontextmanager
async def admit(service: Service, context: Any, method: str, request_id: str = "") -> AsyncIterator[CallContext]:
    """Turns a CallError into the call's status. On a disconnect or a deadline, gRPC cancels the block."""
    sender = grpc_credentials(context, service.model.access)
    try:
        with service.admit(method, sender, request_id, context.time_remaining()) as call:
            yield call
    except CallError as error:
        await refuse(context, error)


async def authenticate(service: Service, context: Any) -> Caller:
    """For calls that are answered in any state of the server."""
    access = service.model.access
    try:
        return access.identify(grpc_credentials(context, access))
    except CallError as error:
        await refuse(context, error)


async def refuse(context: Any, error: CallError) -> NoReturn:
    """gRPC's abort raises, with the error as the call's status."""
    raise await context.abort(StatusCode[error.kind.name], str(error)[:_MAX_STATUS_CHARACTERS])
